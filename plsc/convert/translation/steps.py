"""Writes the steps of an `OnnxNet`, and makes a graph for one batch size serve any other.

An ONNX graph often has its batch size in its constants, where nothing shows which number that is. So the
graph is read at one size, 1 if it is free, and the steps run it for each group of that many images at once: a
tensor of shape `[a, b, c]` becomes `[groups, a, b, c]`. For an op that leaves the first axis alone, it
becomes `[groups * a, b, c]`, as in a Layer written by hand. Both hold the same numbers in the same order, so
a reshape is written only where a step needs another layout than the last one left.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from plsc.checkpoint.files import Tensors
from plsc.convert.translation.probing import Shape


@dataclass(frozen=True)
class Varying:
    """A tensor that depends on the images."""

    step: int
    shape: Shape  # in the ONNX graph
    tail: Shape  # that of the step's result, after its first axis

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def reshape(self, shape: Sequence[int]) -> "Varying":
        return replace(self, shape=tuple(shape))


Operand = Varying | np.ndarray


class Steps:
    def __init__(self, batch: int) -> None:
        self.batch = batch
        self.tensors: Tensors = {}
        self.freezes = False  # Whether new constants stay as they are in training.
        self._steps: list[list[Any]] = []
        self._reshaped: dict[tuple[int, Shape], int] = {}

    def text(self, features: Varying) -> str:
        last = self.laid_out(features, features.shape[1:])
        self.add("reshape", last, shape=[-1, features.shape[1]])
        content = {"batch": self.batch, "features": features.shape[1], "steps": self._steps}
        return json.dumps(content, separators=(",", ":"))

    @contextmanager
    def freezing(self, freezes: bool = True) -> Iterator[None]:
        before = self.freezes
        self.freezes = before or freezes
        yield
        self.freezes = before

    def add(self, name: str, *operands: int | float | None, **keywords: Any) -> int:
        self._steps.append([name, operands, keywords])
        return len(self._steps)

    def keep(self, step: int, **tensors: np.ndarray) -> int:
        for name, values in tensors.items():
            self.tensors[f"steps.{step}.{name}"] = np.nan_to_num(np.asarray(values, np.float32, order="C"))
        return step

    def constant(self, values: np.ndarray, trains: bool = True) -> int:
        trains = trains and not self.freezes and values.dtype.kind == "f" and np.abs(values).max() < 1e4
        return self.keep(self.add("constant", shape=values.shape, trains=bool(trains)), weight=values)

    def vector(self, values: np.ndarray | None) -> int | None:
        """A bias or a scale, if there is one."""
        return None if values is None else self.constant(values.ravel())

    def laid_out(self, x: Varying, tail: Shape) -> int:
        if x.tail == tail:
            return x.step
        if (x.step, tail) not in self._reshaped:
            self._reshaped[x.step, tail] = self.add("reshape", x.step, shape=[-1, *tail])
        return self._reshaped[x.step, tail]

    def each(self, name: str, x: Varying, **keywords: Any) -> Varying:
        """A function of each number by itself."""
        return replace(x, step=self.add(name, x.step, **keywords))

    def along(
        self,
        name: str,
        x: Varying,
        axes: Collection[int],
        result: Shape,
        /,
        *more: int | None,
        **keywords: Any,
    ) -> Varying:
        """A step that works on these axes, and keeps the rank. `keywords` must count axes from the end."""
        cut = 0 if 0 in axes else 1
        step = self.add(name, self.laid_out(x, x.shape[cut:]), *more, **keywords)
        return Varying(step, result, result[cut:])

    def reduced(self, name: str, x: Varying, axes: Collection[int]) -> Varying:
        result = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.along(name, x, axes, result, axis=[axis - x.ndim for axis in axes], keepdim=True)

    def taken(self, x: Varying, axis: int, entries: Iterable[int]) -> Varying:
        """These entries of one axis."""
        indices = [int(each) for each in entries]
        result = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
        place = 1 if axis == 0 else axis  # A step on the first axis has the groups before it.
        if indices == list(range(x.shape[axis])):
            return x
        if indices == list(range(indices[0], indices[-1] + 1)):
            return self.along(
                "slice", x, [axis], result, axes=[place], starts=indices[:1], ends=[indices[-1] + 1]
            )
        return self.along("gather", x, [axis], result, indices=indices, axis=place)

    def transposed(self, x: Varying, order: Sequence[int]) -> Varying:
        result = tuple(x.shape[axis] for axis in order)
        long_axes = [axis for axis in order if x.shape[axis] > 1]
        if long_axes == sorted(long_axes):
            return x.reshape(result)
        if order[0] == 0:
            return self.along("transpose", x, [], result, perm=list(order))
        return self.along("transpose", x, [0], result, perm=[0, *(axis + 1 for axis in order)])

    def combined(self, name: str, *operands: Operand, trains: bool = True) -> Varying:
        """A function of the operands' numbers, with broadcasting."""
        result = np.broadcast_shapes((1,), *(each.shape for each in operands))
        given = [self._unrepeated(each.reshape(_aligned(each.shape, len(result)))) for each in operands]
        cut = _shares_first_axis(given, result)
        steps = [
            float(np.nan_to_num(np.float32(each.item())))
            if isinstance(each, np.ndarray) and each.size == 1
            else self._operand(each, cut, 1, trains)
            for each in given
        ]
        return Varying(self.add(name, *steps), result, result[cut:])

    def product(self, first: Operand, second: Operand) -> Varying:
        outer = np.broadcast_shapes(first.shape[:-2], second.shape[:-2])
        result = (*outer, first.shape[-2], second.shape[-1])
        given = [
            self._unrepeated(each.reshape(_aligned(each.shape, len(result)))) for each in (first, second)
        ]
        cut = _shares_first_axis(given, result) if outer else int(isinstance(second, np.ndarray))
        operands = [self._operand(each, cut, 2, True) for each in given]
        return Varying(self.add("matmul", *operands), result, result[cut:])

    def joined(self, parts: Sequence[Operand], axis: int, result: Shape) -> Varying:
        some = next(each for each in parts if isinstance(each, Varying))
        cut = int(axis > 0)
        steps = []
        for part in parts:
            if part.shape[axis] == 0:
                continue
            if isinstance(part, np.ndarray):  # such as a class token, which each group needs
                zeros = self.each("zeros_like", self.taken(some, axis, [0] * part.shape[axis]))
                part = self.combined("add", zeros, part)
            steps.append(self.laid_out(part, part.shape[cut:]))
        return Varying(self.add("concat", *steps, axis=axis - len(result)), result, result[cut:])

    def _operand(self, x: Operand, cut: int, least_rank: int, trains: bool) -> int:
        if isinstance(x, Varying):
            return self.laid_out(x, x.shape[cut:])
        while x.ndim > least_rank and len(x) == 1:
            x = x[0]
        return self.constant(x, trains)

    def _unrepeated(self, x: Operand) -> Operand:
        """Exporters copy a class token for each image of a fixed batch. The copies must train as one."""
        for axis, size in enumerate(x.shape[:-1][:2]):
            if isinstance(x, np.ndarray) and size == self.batch and (x == x.take([0], axis)).all():
                x = x.take([0], axis)
        return x


def _aligned(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _shares_first_axis(operands: Sequence[Operand], result: Shape) -> int:
    return int(all(each.shape[0] == (result[0] if isinstance(each, Varying) else 1) for each in operands))
