"""Finds the built-in ops that the native kernels cover, each with its gradient op."""

from collections.abc import Callable
from dataclasses import dataclass

import paddle

from passes import ir
from passes.ir import Operation, Program, Value

CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
CONVOLUTION_GRADS = ("conv2d_grad", "depthwise_conv2d_grad")

# A stage has at most one op of each rank, in this order.
_STAGE_RANK = {"batch_norm_": 0, "relu": 1, "prelu": 1, "pool2d": 2}
_STAGE_OPS = (*_STAGE_RANK, "batch_norm_grad", "relu_grad", "prelu_grad", "pool2d_grad")
_RESERVE_SPACE = 5  # batch norm's last result, which only its gradient reads


@dataclass(frozen=True)
class Layer:
    forward: Operation
    backward: Operation | None

    @property
    def kind(self) -> str:
        return ir.kind(self.forward)

    @property
    def ops(self) -> list[Operation]:
        return [self.forward] if self.backward is None else [self.forward, self.backward]


def find_convolutions(program: Program) -> list[Operation]:
    """Convolutions and their gradients, which are replaced independently of each other."""
    return [
        op
        for op in program.global_block().ops
        if ir.kind(op) in CONVOLUTIONS + CONVOLUTION_GRADS and _is_plain(op) and _covers_convolution(op)
    ]


def find_layers(program: Program) -> list[Layer]:
    """Batch norms, activations and poolings, which are replaced together with their gradients."""
    ops = [op for op in program.global_block().ops if ir.kind(op) in _STAGE_OPS and _is_plain(op)]
    unclaimed = {op.id() for op in ops}
    layers = []
    for op in ops:
        if ir.kind(op) not in _COVERS or not _COVERS[ir.kind(op)](op):
            continue
        grads = _gradient_ops(op)
        if len(grads) > 1 or any(grad.id() not in unclaimed for grad in grads):
            continue
        layer = Layer(op, grads[0] if grads else None)
        if layer.kind != "batch_norm_" or _is_internal(op.result(_RESERVE_SPACE), [layer]):
            unclaimed -= {grad.id() for grad in grads}
            layers.append(layer)
    return layers


def group_stages(layers: list[Layer], held: Callable[[Value], bool]) -> list[list[Layer]]:
    """Runs of batch norm, activation and pooling, cut wherever anything else needs a value between them."""
    stages: list[list[Layer]] = []
    by_output: dict[int, list[Layer]] = {}
    for layer in layers:
        stage = by_output.pop(layer.forward.operand_source(0).hash(), None)
        if stage is None or not _continues(stage[-1], layer, held):
            stage = []
            stages.append(stage)
        stage.append(layer)
        by_output[layer.forward.result(0).hash()] = stage
    # Paddle's own ReLU is as fast as memory allows.
    return [stage for stage in stages if [layer.kind for layer in stage] != ["relu"]]


def exists(value: Value) -> bool:
    """False for an input that was left out, and for a gradient that nobody asked for."""
    return value.initialized()


def _is_plain(op: Operation) -> bool:
    """Whether `op` works on float32 NCHW images and keeps no result in the scope."""
    image = op.operand_source(0)
    return (
        image.is_dense_tensor_type()
        and image.dtype == paddle.float32
        and len(image.shape) == 4
        and 0 not in image.shape
        and op.attrs().get("data_format", "NCHW") == "NCHW"
        and not any(exists(result) and result.persistable for result in op.results())
    )


def _covers_convolution(op: Operation) -> bool:
    return op.attrs()["padding_algorithm"] in ("EXPLICIT", "VALID") and min(op.attrs()["paddings"]) >= 0


def _covers_batch_norm(op: Operation) -> bool:
    attrs, (height, width) = op.attrs(), op.operand_source(0).shape[2:]
    # Paddle passes a lone value through unnormalised, and with these two flags set its forward pass uses
    # the batch's statistics but its gradient the running ones.
    return (
        max(height, width) > 1
        and not (attrs["is_test"] and attrs["trainable_statistics"])
        and all(exists(value) for value in op.operands_source())
    )


def _covers_prelu(op: Operation) -> bool:
    return op.attrs()["mode"] in ("channel", "all")


def _covers_pool(op: Operation) -> bool:
    attrs, window = op.attrs(), op.operand_source(1).get_defining_op()
    return (
        attrs["pooling_type"] == "max"
        and ir.kind(window) == "full_int_array"
        and window.attrs()["value"] == attrs["strides"] == [2, 2]
        and attrs["padding_algorithm"] == "EXPLICIT"
        and not (any(attrs["paddings"]) or attrs["adaptive"] or attrs["global_pooling"])
    )


_COVERS: dict[str, Callable[[Operation], bool]] = {
    "batch_norm_": _covers_batch_norm,
    "relu": lambda op: True,
    "prelu": _covers_prelu,
    "pool2d": _covers_pool,
}


def _gradient_ops(op: Operation) -> list[Operation]:
    """The ops that differentiate `op`, known by the values of `op` that they read."""
    kind = ir.kind(op)
    if kind == "batch_norm_":
        reads = {"saved_mean": op.result(3)}
    elif kind == "prelu":
        reads = {"x": op.operand_source(0), "alpha": op.operand_source(1)}
    else:
        reads = {"out": op.result(0)}
    return [
        user
        for user in ir.users(next(iter(reads.values())))
        if ir.kind(user) == f"{kind.rstrip('_')}_grad"
        and all(value.is_same(ir.operand(user, name)) for name, value in reads.items())
    ]


def _continues(last: Layer, layer: Layer, held: Callable[[Value], bool]) -> bool:
    """Whether `layer` may follow `last` in a stage, where the value between them and its gradient vanish."""
    if _STAGE_RANK[last.kind] >= _STAGE_RANK[layer.kind] or len(last.ops) != len(layer.ops):
        return False
    between = [last.forward.result(0)]
    if layer.backward is not None:
        between.append(ir.operand(last.backward, "out_grad"))
        if not between[1].is_same(layer.backward.result(0)):
            return False
    return all(_is_internal(value, [last, layer]) and not held(value) for value in between)


def _is_internal(value: Value, layers: list[Layer]) -> bool:
    own = {op.id() for layer in layers for op in layer.ops}
    return all(user.id() in own for user in ir.users(value))
