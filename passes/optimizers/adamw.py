"""Adam and AdamW. Their catch-up law holds to within `ERROR_BOUND`.

k steps after its last gradient, an element's moments are m * b1^k and v * b2^k. With s = sqrt(v), step t then
moves it by

    m * b1^k * rate_t / (s * b2^(k/2) + floor_t),
    rate_t = lr_t * sqrt(1 - b2^t) / (1 - b1^t),    floor_t = epsilon * sqrt(1 - b2^t).

The sum of these moves is m times a function of s, which all rows of one slot of the history share. For a
number F near the floors, u = F / (s + F) lies in (0, 1], and the function is u times a smooth function of
x = 2u - 1. A slot holds the polynomial that equals the latter at Chebyshev's points. That is linear in the
moves, so each step adds its own, under any schedule, and decoupled decay scales the sum.

A slot is (keep, first, second, 1 / F, the polynomial's coefficients from the lowest up). The element is now
`keep * w - m * u * polynomial(x)`, and its moments are `first * m` and `second * v`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Operation, Value, ops
from passes.optimizers import Optimizer, affine

# The error is a share of the distance that the element would move if the learning rate stayed at its highest.
ERROR_BOUND = 2e-5
# These two must agree with plsc/kernels/head/formulas.h.
LEADING = 4
MOST_TERMS = 16
_LEAST_EPSILON = 1e-20  # s / F must fit float32
_CONSTANTS = ("beta1", "beta2", "epsilon")


@dataclass(frozen=True)
class AdamW(Optimizer):
    op_kinds = ("adam_", "adamw_")
    classes = ("Adam", "AdamW")
    state: ClassVar = {name: name for name in ("moment1", "moment2", "moment2_max")}

    constants: tuple[float, ...] = ()  # beta1, beta2 and epsilon, unless one is known only at run time
    decay: float = 0.0
    amsgrad: bool = False
    has_lr_ratio: bool = False

    @classmethod
    def of_op(cls, op: Operation, l2: float) -> AdamW:
        values = [ir.operand(op, name) for name in _CONSTANTS]
        own = op.attrs()
        constants = _as_kernel_gets([ir.literal(each) for each in values], values[0].dtype == paddle.float64)
        decay = own["coeff"] if own.get("with_decay") else 0.0
        return cls(l2, constants, decay, own.get("amsgrad", False), own.get("lr_ratio", 1) != 1)

    @classmethod
    def of_python(cls, optimizer: Any, l2: float) -> AdamW:
        constants = _as_kernel_gets([getattr(optimizer, f"_{name}") for name in _CONSTANTS], False)
        decay = getattr(optimizer, "_weight_decay", 0.0)
        has_ratio = bool(getattr(optimizer, "_lr_ratio", None))
        return cls(l2, constants, decay, optimizer._amsgrad, has_ratio)

    @staticmethod
    def create(rate: Any, decay: float | None, settings: Any) -> Any:
        return paddle.optimizer.AdamW(
            rate, settings.adam_beta1, settings.adam_beta2, settings.adam_epsilon, weight_decay=decay
        )

    def used_state(self) -> list[str]:
        return list(self.state) if self.amsgrad else ["moment1", "moment2"]

    def kernel_rule(self, op: Operation) -> dict[str, Any]:
        return {
            "kind": 1,
            **self._named_constants(),
            "first_power": ir.operand(op, "beta1_pow"),
            "second_power": ir.operand(op, "beta2_pow"),
        }

    def why_not_native(self) -> str | None:
        is_usual = self.constants and not self.amsgrad and not self.has_lr_ratio
        return None if is_usual else "Adam has amsgrad, an lr_ratio, or betas that are only known at run time"

    def merged_form(self, op: Operation) -> tuple[str, tuple[str, ...], dict[str, Any]] | None:
        if ir.kind(op) != "adamw_" or self.why_not_native() or op.attrs()["use_global_beta_pow"]:
            return None
        inputs = ("param", "grad", "moment1", "moment2", "beta1_pow", "beta2_pow")
        return "many_adamw", inputs, self._named_constants()

    def why_not_lazy(self) -> str | None:
        reason = super().why_not_lazy() or self.why_not_native()
        if reason:
            return reason
        try:
            Series.shortest(*self.constants)
        except PassError as error:
            return str(error)
        return None

    def history_width(self, decays: bool) -> int:
        return Series.shortest(*self.constants).width

    def advanced(self, history: Any, op: Operation, keep: Value) -> Value:
        series = Series.shortest(*self.constants)
        skips = ir.operand(op, "skip_update")
        powers = [ir.operand(op, f"beta{number}_pow") for number in (1, 2)]
        taken = None if skips is None else paddle.logical_not(skips).astype("float64").reshape([1])
        lr = ir.cast(ir.operand(op, "learning_rate"), paddle.float64)
        if self.decay:
            loss = lr * ir.constant(np.array([self.decay]))
            keep = ir.cast(keep, paddle.float64) * (1 - (loss if taken is None else loss * taken))
        return series.advanced(history.with_current_slot(series.opened(powers[1])), lr, powers, keep, taken)

    @staticmethod
    def identity(width: int) -> np.ndarray:
        return (np.arange(width) < LEADING).astype(np.float64)[None]

    @staticmethod
    def caught_up(stored: Sequence[np.ndarray], factors: Sequence[np.ndarray]) -> list[np.ndarray]:
        w, m, v = stored
        keep, first, second, inverse_floor, *terms = factors
        u = 1 / (np.sqrt(v) * inverse_floor + 1)
        x = 2 * u - 1
        polynomial = functools.reduce(lambda total, term: total * x + term, reversed(terms))
        return [keep * w - m * u * polynomial, first * m, second * v]

    @staticmethod
    def current_weights(stored: Sequence[Value], factors: Sequence[Value]) -> Value:
        w, m, v = stored
        keep, _, _, inverse_floor, *terms = factors
        u = ops.reciprocal_(ops.scale_(ops.multiply_(ops.sqrt(v), inverse_floor), 1.0, 1.0, True))
        x = ops.scale(u, 2.0, -1.0, True)
        polynomial = ops.add_(ops.multiply(x, terms[-1]), terms[-2])
        for term in reversed(terms[:-2]):
            polynomial = ops.add_(ops.multiply_(polynomial, x), term)
        return ops.subtract_(ops.multiply_(w, keep), ops.multiply_(ops.multiply_(polynomial, u), m))

    @staticmethod
    def current_state(stored: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        return [ops.multiply_(stored[1], factors[1]), ops.multiply_(stored[2], factors[2])]

    def _named_constants(self) -> dict[str, float]:
        beta1, beta2, epsilon = self.constants
        return {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "decay": self.decay}


def _as_kernel_gets(numbers: list[Any], are_double: bool) -> tuple[float, ...]:
    if not all(isinstance(each, int | float) for each in numbers):
        return ()
    return tuple(np.array(numbers, np.float64 if are_double else np.float32).tolist())


@dataclass(frozen=True)
class Series:
    """The polynomial for some settings: its length, and the age of the step whose floor is F."""

    beta1: float
    beta2: float
    epsilon: float
    terms: int
    age: float

    @classmethod
    @functools.cache
    def shortest(cls, beta1: float, beta2: float, epsilon: float) -> Series:
        """The shortest series that keeps the error bound. Raises `PassError` if there is none."""
        if epsilon < _LEAST_EPSILON:
            raise PassError(f"Adam's epsilon is {epsilon:g}, and catching up needs at least {_LEAST_EPSILON}")
        ages = np.geomspace(0.5, 4, 7) / (1 - beta1)
        if beta1 * beta1 < beta2:
            for terms in range(2, MOST_TERMS + 1):
                for age in ages:
                    series = cls(beta1, beta2, epsilon, terms, float(age))
                    if all(series.error(start) <= ERROR_BOUND for start in (1, 2, 4, 16, 64, 1024, 10**9)):
                        return series
        raise PassError(
            f"with beta1 {beta1:.6g} and beta2 {beta2:.6g} the error would be above {ERROR_BOUND}; "
            "1 - beta2 should be at most half of 1 - beta1"
        )

    @property
    def width(self) -> int:
        return LEADING + self.terms

    def error(self, start: int) -> float:
        """The bound, for any s and any schedule, if the last gradient came in step number `start`."""
        b1 = self.beta1
        b2 = self.beta2
        k = np.arange(1.0, min(25 / (1 - b1 / b2**0.5), 4097))
        root = np.sqrt(1 - b2 ** (start + k))
        floors = root * b2 ** (self.age / 2) / np.sqrt(1 - b2 ** (start + self.age))  # over F

        def moves(x: np.ndarray) -> np.ndarray:
            s = ((1 - x) / (1 + x))[:, None]
            return (s + 1) * b1**k * root / (1 - b1 ** (start + k)) / (s * b2 ** (k / 2) + floors)

        x = np.cos(np.linspace(0, np.pi - 1e-6, 8 * self.terms + 1))
        found = np.vander(x, self.terms, increasing=True) @ self._from_points() @ moves(self._points())
        return float((abs(found - moves(x)).sum(1) / moves(x).sum(1).clip(1e-300)).max())

    def opened(self, second_power: Value) -> Value:
        """The slot of the rows that are current, before the step in which b2^t is `second_power`."""
        later = self.beta2 ** (self.age - 1)
        inverse = paddle.rsqrt(affine(second_power, [-later], [1.0]))
        which = np.arange(self.width) == LEADING - 1
        size = self.beta2 ** (self.age / 2) / self.epsilon
        return affine(inverse, which * size, AdamW.identity(self.width)[0] * ~which)

    def advanced(
        self, products: Value, lr: Value, powers: Sequence[Value], keep: Value, taken: Value | None
    ) -> Value:
        """The products after a step. `taken` is 0 if loss scaling has Adam skip it, and else 1."""
        column = np.arange(self.width)
        betas = np.select([column == 1, column == 2], [self.beta1, self.beta2], 1.0)
        on_weights = (column == 0) | (column >= LEADING)
        root = paddle.sqrt(affine(powers[1], [-1.0], [1.0]))
        rate = ir.cast(lr, paddle.float64) * root / affine(powers[0], [-1.0], [1.0])
        factors = affine(keep, on_weights * 1.0, betas * ~on_weights)
        if taken is not None:
            factors = factors + affine(taken, betas - 1, 1 - betas)
            rate = rate * taken
        products = ops.multiply(products, factors)
        first, second, inverse_floor = (products[:, at : at + 1] for at in range(1, LEADING))
        s = (1 - self._points()) / (1 + self._points())
        spread = paddle.matmul(paddle.sqrt(second) / inverse_floor, ir.constant(s[None]))
        moves = ops.multiply_(ops.reciprocal_(ops.add_(spread, affine(root, [self.epsilon], [0.0]))), first)
        to_terms = np.pad((self._from_points() * (s + 1)).T, [(0, 0), (LEADING, 0)])
        return ops.add_(products, paddle.matmul(moves, ir.constant(to_terms) * rate))

    def _points(self) -> np.ndarray:
        return np.cos(np.pi * (np.arange(self.terms) + 0.5) / self.terms)

    def _from_points(self) -> np.ndarray:
        return np.linalg.inv(np.vander(self._points(), increasing=True))
