"""Kill a two-rank run with SIGKILL at random moments, and check that it ends as an unbroken run does.

    python benchmarks/faults.py --kills 50

Each kill takes one rank, or both with their launcher, during start-up, a step or a save. The same command
line is then started again, as a scheduler would.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from plsc.launcher import command as launcher_command

ROOT = Path(__file__).resolve().parent.parent
STEPS_PER_KILL = 12
PATIENCE_SECONDS = 300

# Everything that has state is on: dropout, augmentation, a moving loss scale, lazy rows, several epochs.
SETTINGS = """
    --config_file quickstart --resume True --image_size 16 --embedding_size 32 --batch_size 8
    --num_classes 101 --dropout 0.1 --random_crop 0.2 --color_jitter 0.2 --warmup_num 5 --lr_schedule cosine
    --fp16 True --init_loss_scaling 2 --max_loss_scaling 1e6 --incr_every_n_steps 37
    --log_interval_step 2 --save_interval_step 5 --max_num_last_checkpoint 2 --do_validation_while_train False
"""


def start(output: Path, steps: int) -> psutil.Popen:
    command = [*launcher_command(2, f"{output}-logs"), str(ROOT / "tools/train.py")]
    return psutil.Popen(
        [*command, *SETTINGS.split(), "--train_num", str(steps), "--output", str(output)],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def failure(output: Path, what: str) -> SystemExit:
    logs = "".join(log.read_text()[-2000:] for log in sorted(Path(f"{output}-logs").glob("workerlog.*")))
    return SystemExit(f"FAILED: {what}\n{logs}")


def finish(output: Path, steps: int) -> None:
    if start(output, steps).wait(PATIENCE_SECONDS + steps):
        raise failure(output, "the run did not finish")


def wait_until(ready: Callable[[], object], launcher: psutil.Popen, output: Path) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not ready():
        if launcher.poll() is not None or time.monotonic() > deadline:
            raise failure(output, "the run ended or hung by itself")
        time.sleep(0.002)


def saved_step(output: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in output.glob("step-*")), default=0)


def is_saving(output: Path) -> bool:
    return any(output.glob(".partial-*"))


def alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    living = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                living.append(process)
    return living


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # The death of the one before may have ended it.
            process.kill()


def kill_once(output: Path, steps: int, after_step: int, moment: str, draw: random.Random) -> str:
    """Start the run, kill it, wait until nothing is left of it, and say when the kill landed."""
    launcher = start(output, steps)
    family = [psutil.Process(launcher.pid)]
    try:
        wait_until(lambda: len(launcher.children()) == 2, launcher, output)
        ranks = launcher.children()
        if moment == "start-up":
            # A rank starts its data worker once it has joined the job; checking and loading follow.
            wait_until(ranks[0].children, launcher, output)
            time.sleep(draw.uniform(0, 1))
        else:
            target = max(after_step, saved_step(output) + 1)
            wait_until(lambda: saved_step(output) >= target, launcher, output)
            time.sleep(draw.uniform(0.01, 0.1))
        if moment == "save":
            wait_until(lambda: is_saving(output), launcher, output)
            time.sleep(draw.uniform(0, 0.01))
        family += launcher.children(recursive=True)
        kill(draw.choice([ranks[:1], ranks[1:], [launcher, *ranks]]))
        launcher.wait(PATIENCE_SECONDS)
        deadline = time.monotonic() + 10
        while alive(family) and time.monotonic() < deadline:
            time.sleep(0.05)
        if alive(family):
            raise failure(output, f"left behind: {alive(family)}")
    finally:
        if launcher.poll() is None:
            family += launcher.children(recursive=True)
        kill(family)
    if moment == "start-up":
        return moment
    return "save" if is_saving(output) else "step"


def result(output: Path) -> tuple[dict[str, bytes], list[Any]]:
    """Every tensor file of the last checkpoint, and what metrics.jsonl holds beside timings."""
    files = {path.name: path.read_bytes() for path in max(output.glob("step-*")).glob("*.safetensors")}
    records = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return files, [[record[key] for key in ("step", "loss", "lr", "loss_scale")] for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draw = random.Random(options.seed)
    steps = STEPS_PER_KILL * options.kills + 100
    landed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        unbroken = Path(folder, "unbroken")
        broken = Path(folder, "broken")
        finish(unbroken, steps)
        for number in range(options.kills):
            moment = ("save", "step", "save", "step", "start-up")[number % 5]
            landed[kill_once(broken, steps, STEPS_PER_KILL * number, moment, draw)] += 1
            print(f"kill {number + 1}: newest checkpoint at step {saved_step(broken)}", flush=True)
        finish(broken, steps)
        files, records = result(broken)
        wanted_files, wanted_records = result(unbroken)
        different = [name for name in wanted_files if files.get(name) != wanted_files[name]]
        if different or records != wanted_records:
            raise failure(broken, f"not as in the unbroken run: {different or 'metrics.jsonl'}")
    where = ", ".join(f"{count} in {moment}" for moment, count in sorted(landed.items()))
    print(
        f"{options.kills} kills ({where}) in {steps} steps: {len(files)} tensor files "
        f"and {len(records)} logged steps are identical to the unbroken run's"
    )


if __name__ == "__main__":
    main()
