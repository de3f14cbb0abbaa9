"""What the families' rules share: reading the program's data flow, and the form of a match."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import paddle

from passes import gradients, ir
from passes.ir import Operation, Program, Value
from plsc.device import Device
from plsc.kernels import operators

Replaced = list[tuple[Value, Value]]  # each old value, with the one that takes its place
HALF_TYPES = (paddle.float16, paddle.bfloat16)
# A GPU's thread moves this many channels at once.
PACK = 8


@dataclass(frozen=True)
class Fusion:
    ops: Sequence[Operation]  # those that go
    place: Operation  # the replacement is written before this op
    write: Callable[[], Replaced]


@dataclass(frozen=True)
class Left:
    """A layer that stays in built-in ops."""

    what: str
    why: str


class Graph:
    def __init__(self, program: Program, here: Device, fetchable: Sequence[Value] | None) -> None:
        self.program = program
        self.here = here
        self._fetchable = None if fetchable is None else {value.hash() for value in fetchable}

    @cached_property
    def order(self) -> dict[int, int]:
        """Of the ops that were there when this was first asked."""
        return ir.positions(self.program)

    def ops(self, *kinds: str) -> list[Operation]:
        """Not those inside control flow, nor those whose results are kept in the scope."""
        found = (op for op in self.program.global_block().ops if ir.kind(op) in kinds)
        return [
            op for op in found if not any(each.initialized() and each.persistable for each in op.results())
        ]

    def why_needed(self, value: Value, readers: int = 1) -> str | None:
        """Why `value` cannot vanish inside an operator together with so many of its readers."""
        if self._fetchable is None:
            return "its input may be fetched, because plsc.minimize was not given `fetchable`"
        if value.hash() in self._fetchable or value.persistable:
            return "its input is fetched"
        uses = value.all_used_ops()
        if len(uses) != readers or any(ir.outermost(op).id() != op.id() for op in uses):
            return "other ops read its input too"
        return None

    def sole_reader(self, value: Value, *kinds: str) -> Operation | None:
        """The op of one of these kinds into which `value` can vanish."""
        if self.why_needed(value):
            return None
        (reader,) = ir.users(value)
        return reader if ir.kind(reader) in kinds and not reader.result(0).persistable else None

    def inner_producer(self, value: Value, *kinds: str) -> Operation | None:
        """The op of one of these kinds that gives `value`, if `value` can vanish into its reader."""
        op = value.get_defining_op()
        return op if ir.kind(op) in kinds and not self.why_needed(value) else None


Finder = Callable[[Graph], Iterator[Fusion | Left]]


def is_overwritten(value: Value) -> bool:
    """Whether an op writes to `value`, so that reading it later than the built-in op did is not safe."""
    writers = (op for op in ir.users(value) if op.name().endswith("_"))
    return any(ir.kind(op) != "batch_norm_" and not operators.name_of(op) for op in writers)


def cuts_gradient(op: Operation) -> bool:
    """Whether the caller has stopped the gradient at the op's result."""
    return op.result(0).stop_gradient and not all(each.stop_gradient for each in op.operands_source())


def are_alike(first: Value, second: Value) -> bool:
    """Whether they have one shape, of which only the batch size may be open."""
    return first.shape == second.shape and -1 not in first.shape[1:]


def in_float32(value: Value) -> Value | None:
    """`value` as it was before mixed precision cast it, or None if that is not float32."""
    if value.dtype != paddle.float32 and ir.producer(value) == "cast":
        value = value.get_defining_op().operand_source(0)
    return value if value.dtype == paddle.float32 else None


def describe(value: Value, shape: Sequence[int]) -> None:
    """Give an operator's float32 result its shape. No gradient flows through it."""
    ir.set_shape(value, shape)
    value.stop_gradient = True


Backward = Callable[[Operation, dict[str, Any], list[Value | None]], dict[str, Value]]


def gradient_of(name: str) -> Callable[[Backward], Backward]:
    """Make the function the gradient of an operator.

    It gets the op, its arguments and its results' gradients, and returns its inputs' gradients by their
    names.
    """

    def register(backward: Backward) -> Backward:
        def rule(op: Operation, by_results: list[Value | None]) -> list[Value | None]:
            arguments = operators.arguments_of(op)
            found = backward(op, arguments, by_results)
            inputs = list(arguments.items())[: op.num_operands()]
            for key, value in inputs:
                if value is not None and key in found:
                    found[key].set_type(value.type())
            return [found.get(key) for key, _ in inputs]

        gradients.RULES.update(dict.fromkeys(operators.kinds_of(name), rule))
        return backward

    return register
