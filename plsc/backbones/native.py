"""Swaps a CPU program's slow image ops for native ones.

Before:  conv2d -> batch_norm_ -> relu | prelu -> pool2d         and a gradient op for each
After:   plsc_conv -> plsc_statistics, plsc_stage                plsc_stage_backward -> plsc_conv_backward

A stage is any run of batch norm, activation and pooling in that order. Ops that the kernels do not cover
stay as they are. Every replaced value can still be fetched. The values inside a stage have no replacement, so
layers are joined into one only where the caller has said which values it will fetch.
"""

from collections.abc import Sequence

import paddle

from passes import ir, patches
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc.backbones import native_matching as matching
from plsc.backbones.native_matching import Layer, exists
from plsc.kernels import build

SOURCES = [build.KERNELS / "cpu/backbone/operators.cc"]

Replaced = list[tuple[Value, Value]]


def native_backbone_pass(program: Program, fetchable: Sequence[Value] | None = None) -> Report:
    """Rewrite a CPU program in place, after its backward pass, if it has one, has been built.

    Raises `KernelsUnavailable`, with the program unchanged, if the kernels are needed and cannot be built.
    """
    census, named = Census(program), {value.hash() for value in fetchable or ()}
    convolutions = matching.find_convolutions(program)
    stages = matching.group_stages(
        matching.find_layers(program), lambda value: fetchable is None or value.hash() in named
    )
    if convolutions or stages:
        build.load(SOURCES)
    replaced: Replaced = []
    for op in convolutions:
        _replace_convolution(op, replaced)
    for stage in stages:
        _replace_stage(stage, replaced)
    patches.keep_fetchable(program, replaced)

    stock = convolutions + [op for stage in stages for layer in stage for op in layer.ops]
    # Unlinked first, or `erase` would go on to remove a native op whose result is only ever fetched.
    for op in stock:
        for slot in op.operands():
            slot.set_source(paddle.pir.fake_value())
    ir.erase(stock)
    return census.report("native_backbone_pass", "backbone")


def _replace_convolution(op: Operation, replaced: Replaced) -> None:
    attrs = op.attrs()
    paddings = [0, 0] if attrs["padding_algorithm"] == "VALID" else attrs["paddings"]
    arguments = {
        **dict(zip(("input", "filter", "out_grad"), op.operands_source(), strict=False)),
        **{name: attrs[name] for name in ("strides", "dilations", "groups")},
        "paddings": [paddings[0], paddings[0], paddings[1], paddings[1]] if len(paddings) == 2 else paddings,
    }
    with ir.inserting_before(op):
        if ir.kind(op) in matching.CONVOLUTIONS:
            results = build.call("plsc_conv", **arguments)
        else:
            for_input, for_filter = map(exists, op.results())
            results = build.call(
                "plsc_conv_backward", **arguments, for_input=for_input, for_filter=for_filter
            )
    _redirect(op.results(), results, replaced)


def _replace_stage(stage: list[Layer], replaced: Replaced) -> None:
    first, last = stage[0], stage[-1]
    gone = [layer.forward.result(0) for layer in stage[:-1]]
    gone += [layer.backward.result(0) for layer in stage[1:] if layer.backward is not None]
    replaced += zip(gone, gone, strict=True)
    by_kind = {layer.kind: layer for layer in stage}
    norm, prelu, pool = by_kind.get("batch_norm_"), by_kind.get("prelu"), by_kind.get("pool2d")
    from_batch = norm is not None and not any(
        norm.forward.attrs()[flag] for flag in ("is_test", "use_global_stats")
    )
    arguments = {
        "input": first.forward.operand_source(0),
        **(_replace_statistics(norm.forward, from_batch, replaced) if norm else {}),
        "slope": prelu.forward.operand_source(1) if prelu else None,
        "from_batch": from_batch,
        "relu": "relu" in by_kind,
        "pool": pool is not None,
        "ceil_mode": pool is not None and pool.forward.attrs()["ceil_mode"],
    }
    with ir.inserting_before(last.forward):
        _redirect([last.forward.result(0)], build.call("plsc_stage", **arguments), replaced)
    if first.backward is None or last.backward is None:
        return

    # The earliest of the stage's gradient ops: whatever reads any of their results comes later.
    with ir.inserting_before(last.backward):
        input_grad, scale_grad, bias_grad, slope_grad = build.call(
            "plsc_stage_backward", out_grad=ir.operand(last.backward, "out_grad"), **arguments
        )
    _redirect([first.backward.result(0)], [input_grad], replaced)
    if norm and norm.backward is not None:
        _redirect(norm.backward.results()[1:], [scale_grad, bias_grad], replaced)
    if prelu and prelu.backward is not None:
        _redirect([prelu.backward.result(1)], [slope_grad], replaced)


def _replace_statistics(norm: Operation, from_batch: bool, replaced: Replaced) -> dict[str, Value]:
    """Returns what the stage is to normalise by."""
    image, mean, variance, scale, bias = norm.operands_source()
    settings = {
        "momentum": norm.attrs()["momentum"],
        "epsilon": norm.attrs()["epsilon"],
        "from_batch": from_batch,
    }
    with ir.inserting_before(norm):
        results = build.call(
            "plsc_statistics", input=image, running_mean=mean, running_variance=variance, **settings
        )
    _redirect(norm.results()[1:5], results, replaced)
    return {"mean": results[2], "inverse_std": results[3], "scale": scale, "bias": bias}


def _redirect(stock: Sequence[Value], native: Sequence[Value], replaced: Replaced) -> None:
    for old, new in zip(stock, native, strict=True):
        if exists(old):
            new.set_type(old.type())
            new.stop_gradient = old.stop_gradient
            old.replace_all_uses_with(new)
            replaced.append((old, new))
