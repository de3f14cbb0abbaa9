"""What a step of each GPU recipe moves and launches, counted on its program at the real shapes."""

from collections import Counter

import pytest

from passes import ir
from plsc.kernels import operators
from plsc.timing.recipes import GPU_RECIPES
from tests.gpu.on_stand_in.steps import last_run_of_a_step, of_kind, recipe_model
from tests.gpu.stand_in.building import HERE

# GB of operands and results, and launches, in a run that ends with an update. Attention is not fused.
BUDGETS = {
    "ms1mv3_r50": (23, 630),
    "ms1mv2_r100": (37, 1080),
    "glint360k_r100": (37, 1080),
    "webface42m_r100": (37, 1080),
    "webface42m_vit_b": (166, 1420),
}
LINES = [line.split() for line in (HERE / "gpu_kernels.txt").read_text().splitlines() if line[0] != "#"]
KERNELS = {words[0] for words in LINES if "+view" not in words}
NOT_KERNELS = {words[0] for words in LINES if "+view" in words}
NOT_KERNELS |= {
    "data",
    "full_int_array",
    "if",
    "memcpy_d2h",
    "parameter",
    "combine",
    "yield",
    "shadow_output",
}
# The head reads some rows of its operands, and an update has each of its own as a result too.
ON_THE_CENTRES = {"sample", "join", "softmax", "by_rows", "update", "apply", "accumulate"}
ON_WHOLE_TENSORS = {"many_momentum", "many_adamw", "many_casts", "pack", "unpack_if", "post"}
ON_WHOLE_TENSORS |= {
    name + end for name in ("batch_norm", "activation", "residual_norm") for end in ("", "_backward")
}
SEPARATE_LAYERS = {"batch_norm", "prelu", "layer_norm", "relu6", "add", "add_n", "multiply", "cast"}


def name_of(op):
    return ir.kind(op).rstrip("_")


def moves_its_operands(op):
    """Fails on an op that it does not know."""
    if ours := operators.name_of(op):
        assert ours in ON_THE_CENTRES | ON_WHOLE_TENSORS, ours
        return ours in ON_WHOLE_TENSORS
    name = "assign" if name_of(op) == "assign_out" else name_of(op)
    assert name in KERNELS | NOT_KERNELS, name
    return name in KERNELS and op.name().startswith("pd_op.")


def tensors_of(op):
    values = [value for value in (*op.operands_source(), *op.results()) if value.initialized()]
    values += [part for value in values if value.is_combine() for part in parts_of(value)]
    return [value for value in values if value.is_dense_tensor_type() and -1 not in value.shape]


def parts_of(vector):
    maker = vector.get_defining_op()
    if maker.name() == "builtin.combine":
        return maker.operands_source()
    return [part for op in ir.users(vector) if op.name() == "builtin.split" for part in op.results()]


def test_every_gpu_recipe_has_a_budget():
    assert BUDGETS.keys() == set(GPU_RECIPES)


@pytest.mark.parametrize("recipe", BUDGETS)
def test_a_step_keeps_to_its_budget(recipe, card):
    with card.leaving_out_kernels():
        model, settings = recipe_model(recipe)
        log = last_run_of_a_step(model, settings)
    launched = Counter(entry.name.split()[0] for entry in of_kind(log, "kernel"))
    gigabytes = Counter()
    separate = Counter()
    for op in filter(moves_its_operands, ir.walk(model._program.global_block())):
        gigabytes[name_of(op)] += sum(map(ir.size_in_bytes, tensors_of(op))) / 1e9
        if name_of(op).removesuffix("_grad") in SEPARATE_LAYERS and any(map(is_a_batch, tensors_of(op))):
            separate[name_of(op)] += 1
    print(f"\n{recipe}: {gigabytes.total():.1f} GB, {launched.total()} launches")
    most_gigabytes, most_launches = BUDGETS[recipe]
    assert most_gigabytes / 2 < gigabytes.total() <= most_gigabytes, gigabytes.most_common(16)
    assert most_launches / 2 < launched.total() <= most_launches, launched.most_common(24)
    # What is left lies outside the units or blocks: the pixels' casts, and a ViT's patches, positions and
    # mask.
    assert separate == ({"cast": 6, "add": 2, "add_grad": 2} if "vit" in recipe else {"cast": 2}), separate


def is_a_batch(value):
    """Of images or of tokens."""
    return (
        value.ndim > 2
        and value.shape[0] in (128, 256)
        and ir.known_size(value) > 2**22
        and not value.persistable
    )
