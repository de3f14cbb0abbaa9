"""Running a program with and without passes, so that users can check their own case."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.catching_up import catch_up
from passes.errors import PassError
from passes.ir import Program, Value


@dataclass(frozen=True)
class Comparison:
    """The largest absolute difference in each fetched value, at any step, and in each final variable."""

    steps: int
    differences: dict[str, float]

    @property
    def largest(self) -> float:
        return max(self.differences.values(), default=0.0)

    def __str__(self) -> str:
        where = f", in {max(self.differences, key=self.differences.__getitem__)}" if self.largest else ""
        return f"largest difference over {self.steps} steps: {self.largest:.3g}{where}"


def compare(
    program: Program,
    startup_program: Program,
    rewrite: Callable[[Program, Program], object],
    feeds: Iterable[Mapping[str, Any]],
    fetch_list: Sequence[Value] = (),
    place: Any = None,
) -> Comparison:
    """Train on `feeds` twice: with `program` as it is, and after `rewrite(program, startup_program)`.

    Both runs use copies of the programs, scopes of their own, and the same start values and random numbers.
    A learning-rate scheduler is copied and stepped after each feed. `place` defaults to Paddle's device.
    """
    feeds = list(feeds)
    if not feeds:
        raise PassError("compare needs at least one feed")
    plain, rewritten = _Run(program, startup_program, fetch_list), _Run(program, startup_program, fetch_list)
    with ir.static_mode():
        with paddle.static.scope_guard(rewritten.scope):
            rewrite(rewritten.program, rewritten.startup)
        executor, random_state = paddle.static.Executor(place), paddle.get_rng_state()
        for run in (plain, rewritten):
            with paddle.static.scope_guard(run.scope):
                executor.run(run.startup)
        shared = [name for name in plain.variable_names() if name in rewritten.variable_names()]
        for name in shared:
            ir.scope_tensor(rewritten.scope, name).set(plain.read(name), executor.place)
        for run in (plain, rewritten):
            paddle.set_rng_state(random_state)
            run.train(executor, feeds)
        paddle.set_rng_state(random_state)
    differences = {name: _difference(plain.read(name), rewritten.read(name)) for name in shared}
    for place_in_list in range(len(fetch_list)):
        steps = zip(plain.fetched, rewritten.fetched, strict=True)
        differences[f"fetch_list[{place_in_list}]"] = max(
            _difference(before[place_in_list], after[place_in_list]) for before, after in steps
        )
    return Comparison(len(feeds), differences)


class _Run:
    def __init__(self, program: Program, startup: Program, fetch_list: Sequence[Value]) -> None:
        if ir.is_program_desc(program):
            self.program, self.startup = program.clone(), startup.clone()
            self.fetch_list = [getattr(value, "name", value) for value in fetch_list]
        else:
            (self.program, twins), self.startup = ir.clone(program), ir.clone(startup)[0]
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
        return np.array(ir.scope_tensor(self.scope, name))

    def train(self, executor: Any, feeds: list[Mapping[str, Any]]) -> None:
        with paddle.static.scope_guard(self.scope):
            for feed in feeds:
                self.fetched.append(executor.run(self.program, feed=dict(feed), fetch_list=self.fetch_list))
                if self.scheduler is not None and not isinstance(
                    self.scheduler, paddle.optimizer.lr.ReduceOnPlateau
                ):
                    self.scheduler.step()
            catch_up(self.program)


def _difference(before: np.ndarray, after: np.ndarray) -> float:
    """Equal infinities and NaNs agree; one on a single side is infinitely far off."""
    if before.shape != after.shape:
        return np.inf
    differ = (before != after) & ~((before != before) & (after != after))
    before, after = (_as_float(array[differ]) for array in (before, after))
    return float(np.nan_to_num(np.abs(before - after), nan=np.inf, posinf=np.inf).max(initial=0.0))


def _as_float(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint16:  # how Paddle hands bfloat16 to NumPy
        array = (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)
