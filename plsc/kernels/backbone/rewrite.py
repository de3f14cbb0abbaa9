"""Swaps a CPU program's slow image ops for native ones.

Before:  conv2d -> batch_norm_ -> relu | prelu -> pool2d         and a gradient op for each
After:   plsc_conv -> plsc_statistics, plsc_stage                plsc_stage_backward -> plsc_conv_backward

A stage is any run of batch norm, activation and pooling in that order. Ops that the kernels do not cover
stay as they are. A value that a caller holds stays fetchable.
"""

from collections.abc import Sequence
from pathlib import Path

import paddle

from passes import ir
from passes.ir import Operation, Program, Value
from passes.report import Census, Report
from plsc.kernels import build
from plsc.kernels.backbone import matching
from plsc.kernels.backbone.handles import Handles
from plsc.kernels.backbone.matching import Layer, exists

SOURCES = [Path(__file__).with_name("operators.cc")]


def native_backbone_pass(program: Program) -> Report:
    """Rewrite a CPU program in place, after its backward pass has been built.

    Raises `KernelsUnavailable`, with the program unchanged, if the kernels are needed and cannot be built.
    """
    census = Census(program)
    convolutions, layers = matching.find_convolutions(program), matching.find_layers(program)
    if convolutions or layers:
        _replace(convolutions, layers)
    return census.report("native_backbone_pass", "backbone")


def _replace(convolutions: list[Operation], layers: list[Layer]) -> None:
    handles = Handles()
    stages = matching.group_stages(layers, handles)
    if convolutions or stages:
        build.load(SOURCES)
    for op in convolutions:
        _replace_convolution(op, handles)
    for stage in stages:
        _replace_stage(stage, handles)

    replaced = convolutions + [op for stage in stages for layer in stage for op in layer.ops]
    # Unlinked first, or `erase` would go on to remove a native op whose result is only ever fetched.
    for op in replaced:
        for slot in op.operands():
            slot.set_source(paddle.pir.fake_value())
    ir.erase(replaced)


def _replace_convolution(op: Operation, handles: Handles) -> None:
    attrs = op.attrs()
    paddings = [0, 0] if attrs["padding_algorithm"] == "VALID" else attrs["paddings"]
    if len(paddings) == 2:
        paddings = [paddings[0], paddings[0], paddings[1], paddings[1]]
    arguments = [*op.operands_source(), attrs["strides"], paddings, attrs["dilations"], attrs["groups"]]
    with ir.inserting_before(op):
        if ir.kind(op) in matching.CONVOLUTIONS:
            results = build.call("plsc_conv", *arguments)
        else:
            results = build.call("plsc_conv_backward", *arguments, *map(exists, op.results()))
    _redirect(op.results(), results, handles)


def _replace_stage(stage: list[Layer], handles: Handles) -> None:
    first, last = stage[0], stage[-1]
    by_kind = {layer.kind: layer for layer in stage}
    norm, prelu, pool = by_kind.get("batch_norm_"), by_kind.get("prelu"), by_kind.get("pool2d")
    from_batch = norm is not None and not any(
        norm.forward.attrs()[flag] for flag in ("is_test", "use_global_stats")
    )
    arguments = [
        first.forward.operand_source(0),
        *(_replace_statistics(norm.forward, from_batch, handles) if norm else [None] * 4),
        prelu.forward.operand_source(1) if prelu else None,
        from_batch,
        "relu" in by_kind,
        pool is not None,
        pool is not None and pool.forward.attrs()["ceil_mode"],
    ]
    with ir.inserting_before(last.forward):
        _redirect([last.forward.result(0)], build.call("plsc_stage", *arguments), handles)
    if first.backward is None or last.backward is None:
        return

    # The earliest of the stage's gradient ops: whatever reads any of their results comes later.
    with ir.inserting_before(last.backward):
        input_grad, scale_grad, bias_grad, slope_grad = build.call(
            "plsc_stage_backward", ir.operand(last.backward, "out_grad"), *arguments
        )
    _redirect([first.backward.result(0)], [input_grad], handles)
    if norm and norm.backward is not None:
        _redirect(norm.backward.results()[1:], [scale_grad, bias_grad], handles)
    if prelu and prelu.backward is not None:
        _redirect([prelu.backward.result(1)], [slope_grad], handles)


def _replace_statistics(norm: Operation, from_batch: bool, handles: Handles) -> list[Value]:
    """Returns the mean, inverse standard deviation, scale and bias for the stage to apply."""
    image, running_mean, running_variance, scale, bias = norm.operands_source()
    attrs = norm.attrs()
    with ir.inserting_before(norm):
        results = build.call(
            "plsc_statistics",
            image,
            running_mean,
            running_variance,
            attrs["momentum"],
            attrs["epsilon"],
            from_batch,
        )
    _redirect(norm.results()[1:5], results, handles)
    return [*results[2:], scale, bias]


def _redirect(stock: Sequence[Value], native: Sequence[Value], handles: Handles) -> None:
    for old, new in zip(stock, native, strict=True):
        if exists(old):
            handles.redirect(old, new)
