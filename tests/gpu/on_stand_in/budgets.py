"""What a step of each GPU recipe moves and launches, counted on its program at the real shapes."""

import math
from collections import Counter

import paddle
import pytest

from passes import ir
from plsc.checkpoint.manifest import Progress
from plsc.settings import load_settings
from plsc.timing.cases import GPU_RECIPES
from plsc.training.model import Model
from plsc.training.schedule import Schedule
from tests.gpu.stand_in.building import HERE

# GB of operands and results, and launches, in a run that ends with an update. Attention is not fused.
BUDGETS = {
    "ms1mv3_r50": (30, 680),
    "ms1mv2_r100": (48, 1100),
    "glint360k_r100": (48, 1100),
    "webface42m_r100": (48, 1100),
    "webface42m_vit_b": (240, 2050),
}
LINES = [line.split() for line in (HERE / "gpu_kernels.txt").read_text().splitlines() if line[0] != "#"]
VIEWS = {words[0] for words in LINES if "+view" in words}
NOT_KERNELS = {"data", "full_int_array", "if", "memcpy_d2h", "shape64"}
# The head's operators at these sizes, from docs/design/gpu.md. Their traffic is not counted.
NATIVE_LAUNCHES = {
    "plsc_sample": 4,
    "plsc_softmax": 24,
    "plsc_update": 24,
    "plsc_by_rows": 24,
    "plsc_apply": 2,
}


def program_of(recipe, card, monkeypatch):
    monkeypatch.setattr(paddle.static.Executor, "run", lambda *_: None)
    monkeypatch.setattr(card, "free_bytes", lambda: 80 << 30)
    monkeypatch.setattr(card, "has_fused_attention", False)
    settings = load_settings(recipe, {"use_synthetic_dataset": "True"})
    shard = settings.num_classes // 8
    return Model(settings, shard, Schedule(settings, 1, 10**6, Progress()))._program


def ops_of_a_finite_step(program):
    """The last branch runs in place of the update when a step is skipped."""
    ops = list(ir.walk(program.global_block()))
    *_, on_overflow = (op for op in ops if op.name() == "pd_op.if")
    left_out = list(ir.walk(on_overflow.as_if_op().true_block()))
    assert not any(name_of(op).startswith(("plsc", "conv", "matmul")) for op in left_out)
    ids = {op.id() for op in left_out}
    return [op for op in ops if op.id() not in ids]


def name_of(op):
    return op.name().partition(".")[2].rstrip("_")


def is_kernel(op):
    if not op.name().startswith("pd_op.") or name_of(op) in VIEWS | NOT_KERNELS:
        return False
    return name_of(op) != "full" or not op.attrs()["place"].is_cpu_place()


def launches(op):
    if name_of(op).startswith("plsc_many"):  # 60 parameters at a time, and Adam's powers
        return math.ceil(len(op.attrs()["offsets"]) / 60) * (1 + name_of(op).endswith("adamw"))
    return NATIVE_LAUNCHES.get(name_of(op), is_kernel(op))


def moved(op):
    values = [*op.operands_source(), *op.results()]
    values += [
        part for value in values if value.initialized() and value.is_combine() for part in parts_of(value)
    ]
    tensors = [value for value in values if value.initialized() and value.is_dense_tensor_type()]
    return sum(ir.size_in_bytes(value) for value in tensors if -1 not in value.shape) * is_kernel(op)


def parts_of(vector):
    maker = vector.get_defining_op()
    if maker.name() == "builtin.combine":
        return maker.operands_source()
    return [part for op in ir.users(vector) if op.name() == "builtin.split" for part in op.results()]


def test_every_gpu_recipe_has_a_budget():
    assert BUDGETS.keys() == set(GPU_RECIPES)


@pytest.mark.parametrize("recipe", BUDGETS)
def test_a_step_keeps_to_its_budget(recipe, card, monkeypatch):
    gigabytes, launched = Counter(), Counter()
    program = program_of(recipe, card, monkeypatch)
    for op in ops_of_a_finite_step(program):
        gigabytes[name_of(op)] += moved(op) / 1e9
        launched[name_of(op)] += launches(op)
    print(f"\n{recipe}: {gigabytes.total():.1f} GB, {launched.total()} launches")
    most_gigabytes, most_launches = BUDGETS[recipe]
    assert most_gigabytes / 2 < gigabytes.total() <= most_gigabytes, gigabytes.most_common(16)
    assert most_launches / 2 < launched.total() <= most_launches, launched.most_common(24)
