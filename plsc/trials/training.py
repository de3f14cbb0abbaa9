"""The families that change weights, compared with the built-in ops over a few steps of training."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import paddle

from plsc import device
from plsc.step import machine
from plsc.step.mailbox import Mailbox
from plsc.trials import record
from plsc.trials.running import QUICK, Trained, Verdict, cases, exacting
from plsc.trials.scenario import Scenario

# The update's cases skip steps, put a margin's statistics back, accumulate, and cast a parameter.
CASES = {"head": QUICK, "update": ("adaface", "adamw", "accumulation", "float16 backbone")}


def verdicts(family: str, trained: Trained) -> Iterator[Verdict]:
    def after_training(kernels: str, name: str) -> Scenario:
        scenario = trained.get((kernels, name))
        if scenario is None:
            scenario = cases(kernels, False)[name]
            scenario = replace(scenario, minimize={**scenario.minimize, "fetchable": []})
            with exacting():
                scenario.errors()
        return scenario

    # Only together with the native head does the GPU skip a step by itself.
    with_head = family == "update" and not machine.survey({"head"}, record.failure).obstacles
    for name in CASES[family]:
        native = after_training("head,update" if with_head else family, name)
        errors = native.differences_from(after_training("graph", name))
        yield Verdict.of_all_ranks(f"{family} against built-in ops, {name}", errors, native.tolerance)
    if family == "update":
        yield Verdict.of_all_ranks("results that are read late", _errors_of_the_mailbox(), 0)


def _errors_of_the_mailbox() -> list[float]:
    slots = 3
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        mailbox = Mailbox(paddle.static.data("x", [5]) * 2, slots)
    executor = paddle.static.Executor(device.current().place)
    scope = paddle.static.Scope()
    errors = []
    for rows in np.arange(2 * slots * 5, dtype=np.float32).reshape(2, slots, 5):
        for row in rows:
            executor.run(program, {"x": row}, scope=scope)
        errors += [float(abs(mailbox.collect() - 2 * row).max()) for row in rows]
    return errors
