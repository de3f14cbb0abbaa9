"""Step times of PaddleRec's ranking models: on Paddle 2.6 as they ship, and on Paddle 3 after the passes.

make test-paddle2    # installs Paddle 2.6
python benchmarks/paddlerec.py PATH/TO/PaddleRec .venv-paddle2/bin/python
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

MODELS, BATCHES, UPDATES = ("fm", "dnn"), (16, 512), ("lazy_mode", "lazy", "sampled")
STEPS, ROUNDS = 100, 5


def step_milliseconds(folder: str, config: dict, update: str) -> list[float]:
    """For each batch size. It runs in a process of its own, under either Paddle."""
    import numpy as np
    import paddle

    sys.path[:0] = [folder, str(Path(__file__).parents[1])]
    from static_model import StaticModel

    paddle.enable_static()
    paddle.static.auc = lambda **_: (None, None, [None] * 4)  # On Paddle 3 it returns other values.
    model, main = StaticModel(config), paddle.static.default_main_program()
    feeds = model.create_feeds()
    loss = model.net(feeds)["cost"]
    model.create_optimizer()
    if update != "lazy_mode":
        import passes

        for table in [each for each in main.global_block().all_parameters() if each.shape[0] > 100_000]:
            passes.optimize_table(main, table.name, paddle.static.default_startup_program(), update=update)
    executor, random = paddle.static.Executor(paddle.CPUPlace()), np.random.default_rng(0)
    executor.run(paddle.static.default_startup_program())

    def timed(batch: int) -> float:
        label, *ids, dense = feeds
        feed = {each.name: random.integers(1, 10**6, (batch, 1)) for each in ids}
        feed[label.name] = random.integers(2, size=(batch, 1))
        feed[dense.name] = random.random((batch, dense.shape[1]), np.float32)
        start = time.perf_counter()
        executor.run(main, feed, [loss])
        return 1e3 * (time.perf_counter() - start)

    return [statistics.median(timed(batch) for _ in range(STEPS)) for batch in BATCHES]


def main() -> None:
    import yaml

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("paddlerec", type=Path, help="a checkout of PaddleRec")
    parser.add_argument("old_python", help="the Python that has Paddle 2.6")
    given = parser.parse_args()
    print(f"| Model | Batch | {' | '.join(UPDATES)} |\n|---|--:|--:|--:|--:|")
    for name in MODELS:
        folder = given.paddlerec / "models/rank" / name
        settings = yaml.safe_load((folder / "config.yaml").read_text())["hyper_parameters"]
        settings["optimizer.learning_rate"] = settings["optimizer"]["learning_rate"]
        config = {f"hyper_parameters.{key}": value for key, value in settings.items()}
        times = {update: [] for update in UPDATES}
        for update in UPDATES * ROUNDS:
            python = given.old_python if update == "lazy_mode" else sys.executable
            call = f"import paddlerec; print(paddlerec.step_milliseconds{(str(folder), config, update)!r})"
            environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parent)}
            printed = subprocess.check_output(
                [python, "-c", call], env=environment, stderr=subprocess.DEVNULL
            )
            times[update].append(json.loads(printed.splitlines()[-1]))
        for at, batch in enumerate(BATCHES):
            medians = (statistics.median(each[at] for each in times[update]) for update in UPDATES)
            print(f"| `{name}` | {batch} | {' | '.join(f'{each:.1f}' for each in medians)} |")


if __name__ == "__main__":
    main()
