"""Time one case in this process: `python -m plsc.timing.worker CASE_JSON SECONDS RESULT_FILE`."""

import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import plsc
from plsc.errors import UserError
from plsc.launcher import peak_resident_bytes, rank
from plsc.timing import backbone, training
from plsc.timing.cases import Case

EXAMPLE = Path(__file__).parents[2] / "examples/recommendation.py"
_IMAGE_SIZE, _WARM_UP_STEPS, _MOST_STEPS = 56, 6, 200

Figures = dict[str, Any]


def time_steps(step: Callable[[], Any], seconds: float, agree: Callable[[float], float] = float) -> Figures:
    """The median of about `seconds` of steps, after some that let the heap grow to its size."""

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    step()  # which may compile
    warmed = agree(timed())
    for _ in range(_WARM_UP_STEPS - 2):
        warmed += agree(timed()) if warmed < 2 * seconds else 0
    times = [timed()]
    times += [timed() for _ in range(min(int(seconds / agree(times[0])), _MOST_STEPS))]
    return {"seconds": statistics.median(times), "steps": len(times)}


def _plsc(case: Case, seconds: float) -> Figures:
    plsc.init("cpu")
    import paddle

    from plsc import device
    from plsc.distributed import job

    batch = case.batch // job.world_size()
    features = paddle.create_parameter([batch, case.dim], "float32")
    options = dict(case.options)
    of_step = {name: options.pop(name) for name in case.options if name.endswith(("_clip", "_steps"))}
    optimizer = paddle.optimizer.Momentum(0.1, 0.9, weight_decay=5e-4)
    if options.pop("optimizer", None):
        optimizer = paddle.optimizer.AdamW(1e-3, weight_decay=0.1)
    head = plsc.LargeScaleClassifier(case.classes, case.dim, case.ratio, **options)
    loss = head(features, paddle.static.data("labels", [batch], "int64"))
    plsc.minimize(optimizer, loss, **of_step)
    runs = of_step.get("accumulate_steps", 1)
    executor, random = paddle.static.Executor(device.current().place), np.random.default_rng(job.rank())
    executor.run(paddle.static.default_startup_program())

    def step() -> None:
        for labels in random.integers(case.classes, size=(runs, batch)):
            (value,) = executor.run(feed={"labels": labels}, fetch_list=[loss])
        if not np.isfinite(value):
            raise RuntimeError("the loss is not finite, so the update was skipped")

    figures = time_steps(step, seconds, lambda time: max(job.all_gather_json(time)))
    figures["seconds"] /= runs
    return {**figures, "peak_bytes": sum(job.all_gather_json(peak_resident_bytes()))}


def _torch_head(case: Case, seconds: float) -> Figures:
    from plsc.timing import peers

    build = getattr(peers, case.contender.removeprefix("torch "))
    return time_steps(build(case.classes, case.dim, case.batch, case.sample), seconds)


def _numpy_floor(case: Case, seconds: float) -> Figures:
    random = np.random.default_rng(0)
    features, rows = (random.random((count, case.dim), np.float32) for count in (case.batch, case.sample))
    logits = np.empty((case.batch, case.sample), np.float32)
    by_features, by_rows = np.empty_like(features), np.empty_like(rows)

    def step() -> None:
        np.matmul(features, rows.T, out=logits)
        np.matmul(logits, rows, out=by_features)
        np.matmul(logits.T, features, out=by_rows)

    return time_steps(step, seconds)


def _plsc_backbone(case: Case, seconds: float) -> Figures:
    return time_steps(backbone.paddle_step(case.options["kernels"], case.batch, _IMAGE_SIZE), seconds)


def _torch_backbone(case: Case, seconds: float) -> Figures:
    return time_steps(backbone.torch_step(case.batch, _IMAGE_SIZE), seconds)


def _training(case: Case, seconds: float) -> Figures:
    build = training.torch_step if case.uses_torch else training.plsc_step
    return time_steps(build(case, training.write_images(Path("images"), _IMAGE_SIZE), _IMAGE_SIZE), seconds)


def _recommendation(case: Case, seconds: float) -> Figures:
    plsc.init("cpu")
    training = runpy.run_path(str(EXAMPLE))["train"](case.classes, case.dim, case.batch, 10, **case.options)
    return {"seconds": training.step_seconds, "steps": 10, "note": f"last loss {training.losses[-1]:.6f}"}


def _recipe(case: Case, seconds: float) -> Figures:
    from plsc.distributed import job
    from plsc.timing import recipes

    def timer(step: Callable[[], Any]) -> Figures:
        return time_steps(step, seconds, lambda time: max(job.all_gather_json(time)))

    return recipes.figures(case.options["recipe"], case.options["flags"], timer)


CONTENDERS = {
    "recipe": _recipe,
    "plsc": _plsc,
    **{f"torch {name}": _torch_head for name in ("rows", "compiled", "adamw", "dense", "floor", "traffic")},
    "plsc training": _training,
    "torch training": _training,
    "numpy floor": _numpy_floor,
    "plsc backbone": _plsc_backbone,
    "torch backbone": _torch_backbone,
    "recommendation": _recommendation,
}

if __name__ == "__main__":
    given = Case(**json.loads(sys.argv[1]))
    try:
        measured = CONTENDERS[given.contender](given, float(sys.argv[2]))
    except UserError as error:  # such as a recipe that does not fit in memory
        measured = {"note": str(error)}
    if rank() == 0:
        Path(sys.argv[3]).write_text(json.dumps({"peak_bytes": peak_resident_bytes(), **measured}))
