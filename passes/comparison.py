"""Running a program with and without passes, so that users can check their own case."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.errors import PassError
from passes.ir import Program, Value
from passes.lazy.owner import catch_up

# A difference up to this size is rounding. It is relative for values above 1, and absolute for others.
_ROUNDING = 1e-5
# How far beyond a program's own noise a difference must lie to count against the rewrite.
_BEYOND_NOISE = 30
_BEYOND_EARLY_NOISE = 1000
_SAME = "the numbers are the same"
_DIFFERS = "the rewrite changes the numbers"


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Print it for a summary.

    - `differences` has the largest absolute difference by name, for each fetched value over all steps and for
      each variable at the end.
    - `largest` is the largest of those.
    - `verdict` says whether the rewrite is the cause of a difference.
    """

    steps: int
    differences: dict[str, float]
    verdict: str = ""

    @property
    def largest(self) -> float:
        return max(self.differences.values(), default=0.0)

    def __str__(self) -> str:
        where = f", in {max(self.differences, key=self.differences.__getitem__)}" if self.largest else ""
        return f"largest difference over {self.steps} steps: {self.largest:.3g}{where}; {self.verdict}"


def compare(
    program: Program,
    startup_program: Program,
    rewrite: Callable[[Program, Program], object],
    feeds: Iterable[Mapping[str, Any]],
    fetch_list: Sequence[Value] = (),
    place: Any = None,
) -> Comparison:
    """Train on `feeds` with and without `rewrite(program, startup_program)`, and return a `Comparison`.

    Both runs use copies of the programs, separate scopes, and the same initial values and random numbers. A
    learning-rate scheduler is copied, and stepped after each feed. `place` defaults to Paddle's device. Up to
    three copies of the model are in memory at once.
    """
    feeds = list(feeds)
    if not feeds:
        raise PassError("compare needs at least one feed")
    with ir.static_mode():
        plain = _Run(program, startup_program, fetch_list)
        rewritten = _Run(program, startup_program, fetch_list)
        with paddle.static.scope_guard(rewritten.scope):
            rewrite(rewritten.program, rewritten.startup)
        executor = paddle.static.Executor(place)
        random_state = paddle.get_rng_state()
        executor.run(plain.startup, scope=plain.scope)
        start = {name: plain.read(name) for name in plain.variable_names()}

        def trained(run: _Run, values: Mapping[str, np.ndarray]) -> _Run:
            executor.run(run.startup, scope=run.scope)
            for name in set(values) & set(run.variable_names()):
                run.scope.find_var(name).get_tensor().set(values[name], executor.place)
            paddle.set_rng_state(random_state)
            run.train(executor, feeds)
            paddle.set_rng_state(random_state)
            return run

        found = _Gap.between(trained(plain, start), trained(rewritten, start))
        del rewritten

        def control(values: Mapping[str, np.ndarray]) -> _Gap:
            return _Gap.between(plain, trained(_Run(program, startup_program, fetch_list), values))

        return Comparison(len(feeds), found.differences, _verdict(found, control, start))


@dataclass(frozen=True)
class _Gap:
    differences: dict[str, float]
    relative: float  # the largest difference, divided by the size of the values if that is above 1
    by_step: np.ndarray  # for each step, the largest relative difference among the values fetched so far

    @classmethod
    def between(cls, one: _Run, other: _Run) -> _Gap:
        shared = [name for name in one.variable_names() if name in other.variable_names()]
        final = {name: _difference(one.read(name), other.read(name)) for name in shared}
        pairs = zip(one.fetched, other.fetched, strict=True)
        fetched = np.array([list(map(_difference, *pair)) for pair in pairs]).reshape(len(one.fetched), -1, 2)
        final |= {f"fetch_list[{place}]": tuple(each) for place, each in enumerate(fetched.max(0))}
        return cls(
            {name: float(absolute) for name, (absolute, _) in final.items()},
            max((relative for _, relative in final.values()), default=0.0),
            np.maximum.accumulate(fetched[..., 1].max(1, initial=0.0)),
        )


def _verdict(
    found: _Gap, control: Callable[[Mapping[str, np.ndarray]], _Gap], start: dict[str, np.ndarray]
) -> str:
    if found.relative <= _ROUNDING:
        return _SAME
    again = control(start)
    if again.relative * _BEYOND_NOISE >= found.relative:
        return (
            "the program is not repeatable, so the rewrite cannot be judged: run twice as it is, it differs "
            f"from itself by {max(again.differences.values()):.3g}"
        )
    nudged = control({name: _nudged(values) for name, values in start.items()})
    # Rounding takes some steps to grow. A wrong rewrite shows before that.
    is_early = found.by_step > np.maximum(nudged.by_step * _BEYOND_EARLY_NOISE, 10 * _ROUNDING)
    if nudged.relative * _BEYOND_NOISE < found.relative or is_early.any():
        return _DIFFERS
    return (
        "the program amplifies rounding errors: without the rewrite, a change in the last bit of its start "
        f"values grows to {max(nudged.differences.values()):.3g}; compare over fewer steps"
    )


def _nudged(values: np.ndarray) -> np.ndarray:
    """Change the last bit of each number. Scalars, such as the learning rate, stay as they are."""
    if values.dtype.kind != "f" or values.size == 1:
        return values
    return np.nextafter(
        values, values * np.random.default_rng(0).choice(np.array([0, 2], values.dtype), values.shape)
    )


class _Run:
    def __init__(self, program: Program, startup: Program, fetch_list: Sequence[Value]) -> None:
        if ir.is_program_desc(program):
            self.program = program.clone()
            self.startup = startup.clone()
            self.fetch_list = [getattr(value, "name", value) for value in fetch_list]
        else:
            self.program, twins = ir.clone(program)
            self.startup = ir.clone(startup)[0]
            self.fetch_list = [twins.look_up(value) for value in fetch_list]
        self.scheduler = copy.deepcopy(getattr(program, "lr_scheduler", None))
        if self.scheduler is not None:
            self.program.lr_scheduler = self.scheduler
        self.scope = paddle.static.Scope()
        self.fetched: list[list[np.ndarray]] = []

    def variable_names(self) -> list[str]:
        if ir.is_program_desc(self.program):
            names = [variable.name for variable in self.program.list_vars() if variable.persistable]
        else:
            names = list(ir.variables(self.program))
        return [name for name in names if ir.scope_tensor(self.scope, name) is not None]

    def read(self, name: str) -> np.ndarray:
        return np.array(self.scope.find_var(name).get_tensor())

    def train(self, executor: Any, feeds: list[Mapping[str, Any]]) -> None:
        needs_metric = isinstance(self.scheduler, paddle.optimizer.lr.ReduceOnPlateau)
        with paddle.static.scope_guard(self.scope):
            for feed in feeds:
                self.fetched.append(executor.run(self.program, feed=dict(feed), fetch_list=self.fetch_list))
                if self.scheduler is not None and not needs_metric:
                    self.scheduler.step()
            catch_up(self.program)


def _difference(before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
    """The largest difference, as an absolute and as a relative number.

    Equal infinities and NaNs agree. One that is on a single side counts as an infinite difference.
    """
    if before.shape != after.shape:
        return np.inf, np.inf
    differ = (before != after) & ~((before != before) & (after != after))
    before = _as_float(before[differ])
    after = _as_float(after[differ])
    largest = float(np.nan_to_num(np.abs(before - after), nan=np.inf, posinf=np.inf).max(initial=0.0))
    return largest, largest / float(np.abs(before[np.isfinite(before)]).max(initial=1.0))


def _as_float(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16:  # how Paddle hands bfloat16 to NumPy
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)
