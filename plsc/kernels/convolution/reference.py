"""A convolution in plain float64 NumPy. The fields and the results have the names in operators.h."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

Index = tuple[slice | int, ...]


@dataclass(frozen=True)
class Convolution:
    input: np.ndarray
    filter: np.ndarray
    strides: Sequence[int]
    paddings: Sequence[int]
    dilations: Sequence[int]
    groups: int
    bias: np.ndarray | None = None
    relu: bool = False
    ceiling: float = np.inf

    def forward(self) -> dict[str, np.ndarray]:
        padded = self._padded()
        output = np.zeros((len(padded), len(self.filter), *self._output_size()))
        for read, tap, written in self._products():
            output[written] += np.einsum("bcyx,fc->bfyx", padded[read], self.filter[tap])
        if self.bias is not None:
            output += self.bias.reshape(-1, 1, 1)
        return {"output": output.clip(0, self.ceiling) if self.relu else output}

    def backward(self, by_output: np.ndarray) -> dict[str, np.ndarray]:
        if self.relu:
            output = self.forward()["output"]
            by_output = by_output * ((output > 0) & (output < self.ceiling))
        padded = self._padded()
        by_padded = np.zeros_like(padded)
        by_filter = np.zeros_like(self.filter)
        for read, tap, written in self._products():
            by_padded[read] += np.einsum("bfyx,fc->bcyx", by_output[written], self.filter[tap])
            by_filter[tap] = np.einsum("bfyx,bcyx->fc", by_output[written], padded[read])
        top, _, left, _ = self.paddings
        height, width = self.input.shape[2:]
        results = {
            "by_input": by_padded[:, :, top : top + height, left : left + width],
            "by_filter": by_filter,
        }
        if self.bias is not None:
            results["by_bias"] = by_output.sum((0, 2, 3))
        return results

    def _padded(self) -> np.ndarray:
        top, bottom, left, right = self.paddings
        return np.pad(self.input, [(0, 0), (0, 0), (top, bottom), (left, right)])

    def _output_size(self) -> list[int]:
        axes = zip(self._padded().shape[2:], self.filter.shape[2:], self.dilations, self.strides, strict=True)
        return [(size - dilation * (kernel - 1) - 1) // stride + 1 for size, kernel, dilation, stride in axes]

    def _products(self) -> Iterator[tuple[Index, Index, Index]]:
        """For each group and each tap of the filter: its part of the input, the filter and the output."""
        channels = self.filter.shape[1]
        filters = len(self.filter) // self.groups
        size = self._output_size()
        for group, *tap in np.ndindex(self.groups, *self.filter.shape[2:]):
            inputs = slice(group * channels, (group + 1) * channels)
            outputs = slice(group * filters, (group + 1) * filters)
            pixels = [
                slice(at * dilation, at * dilation + count * stride, stride)
                for at, dilation, count, stride in zip(tap, self.dilations, size, self.strides, strict=True)
            ]
            yield (slice(None), inputs, *pixels), (outputs, slice(None), *tap), (slice(None), outputs)
