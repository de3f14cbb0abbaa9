"""Counter-based random numbers in built-in ops: SplitMix64, as `hash` in kernels/head/formulas.h.

Paddle's random ops keep hidden state, which a checkpoint cannot hold and ranks cannot share.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, get_args

import paddle

from passes import ir
from passes.ir import Value

_GAMMA = 0x9E3779B97F4A7C15
_MIX_1 = 0xBF58476D1CE4E5B9
_MIX_2 = 0x94D049BB133111EB
_MASK = 2**64 - 1


class Purpose(IntEnum):
    START_VALUES = 0
    SAMPLING = 1
    ROUNDING = 2
    SHUFFLING = 3


def stream(seed: int, purpose: Purpose, rank: int = 0) -> int:
    """The key of one use of `seed`, as a signed 64-bit number."""
    key = seed & _MASK
    for n in (purpose, rank):
        key = (key + (n + 1) * _GAMMA) & _MASK
        key = ((key ^ (key >> 30)) * _MIX_1) & _MASK
        key = ((key ^ (key >> 27)) * _MIX_2) & _MASK
        key ^= key >> 31
    return _signed(key)


def _signed(number: int) -> int:
    """The int64 that has the low 64 bits of `number`."""
    return (number + 2**63) % 2**64 - 2**63


def integer(number: int) -> Value:
    """An exact int64 constant. Paddle passes constants through double, and Python operands through float."""
    if abs(number) < 2**53:
        return paddle.full([1], number, "int64")
    high, low = divmod(_signed(number), 2**32)
    return integer(high) * integer(2**32) + integer(low)


def shift_right(value: Value, bits: int) -> Value:
    return paddle.bitwise_right_shift(value, integer(bits), is_arithmetic=False)


def hashed(key: Value, n: Value) -> Value:
    """The n-th number of the stream `key`, for each element of `n`."""
    z = (n + integer(1)) * integer(_GAMMA) + key
    z = paddle.bitwise_xor(z, shift_right(z, 30)) * integer(_MIX_1)
    z = paddle.bitwise_xor(z, shift_right(z, 27)) * integer(_MIX_2)
    return paddle.bitwise_xor(z, shift_right(z, 31))


@dataclass(frozen=True)
class StepKey:
    """A step's key in a stream. Native operators take its two fields, which saves some 30 built-in ops."""

    stream: int
    step: Value

    def value(self) -> Value:
        return hashed(integer(self.stream), self.step)


Counter = Literal["sampler_step", "shuffle_step"]


def is_counter(variable: Value) -> bool:
    return variable.name.startswith(get_args(Counter))


def create_counter(name: Counter) -> Value:
    """A persistent int64 that starts at 0, and that a skipped step advances too."""
    startup = paddle.static.default_startup_program()
    with ir.appending_to(startup):
        zero = integer(0)
    name = paddle.utils.unique_name.generate(name)
    return ir.create_variable(paddle.static.default_main_program(), startup, name, zero)


def count_run(counter: Value) -> Value:
    """Advance the counter, and return the number of runs before this one."""
    before = paddle.assign(counter)
    paddle.assign(before + integer(1), counter)
    return before
