"""A whole step of the recipe `words`, from the images to the update, in the trainer and in PyTorch."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from runs import train

STEPS, WARM_UP, BATCH = 60, 20, 256
CONTENDERS = {
    "plsc, two ranks": ("", 2),
    "plsc, one rank": ("", 1),
    "PyTorch, dense": ("dense", 1),
    "PyTorch, sampled rows": ("rows", 1),
    "PyTorch, sampled rows, compiled with the backbone": ("compiled", 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of `plsc dataset words`")
    parser.add_argument("output", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    flags = [
        "--config_file=words",
        f"--data_dir={given.data}",
        f"--train_num={STEPS} steps",
        "--warmup_num=0",
    ]
    times, peaks = {name: [] for name in CONTENDERS}, {}
    for _ in range(given.rounds):
        for name, (peer, ranks) in CONTENDERS.items():
            own = ["--log_interval_step=5", f"--batch_size={BATCH // ranks}"]
            run = train(given.output / name, flags + own, peer=peer, ranks=ranks)
            logged = [record["time"] for record in run.records() if WARM_UP <= record["step"] < STEPS]
            times[name].append(1e3 * np.median(np.diff(logged)) / 5)
            peaks[name] = run.peak_gib
            shutil.rmtree(run.folder)
    first = np.median(next(iter(times.values())))
    print("| | ms a step | ratio | peak GiB a process |\n|---|--:|--:|--:|")
    for name, each in times.items():
        spread = f"{np.median(each):,.0f} ({min(each):,.0f} to {max(each):,.0f})"
        print(f"| {name} | {spread} | {np.median(each) / first:.2f} | {peaks[name]:.2f} |")


if __name__ == "__main__":
    main()
