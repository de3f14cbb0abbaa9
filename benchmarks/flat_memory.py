"""Train for many steps, with logging, validation and saves, and check that memory does not grow.

python benchmarks/flat_memory.py --steps 20000 [--ranks 2]
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from plsc.launcher import command as launcher_command

ROOT = Path(__file__).resolve().parent.parent
LOG_INTERVAL = 10
ALLOWED_GROWTH = 0.02

SETTINGS = f"""
    --config_file quickstart --image_size 8 --embedding_size 32 --batch_size 8 --num_classes 5000
    --dropout 0.1 --random_crop 0.2 --fp16 True --lr_schedule cosine
    --log_interval_step {LOG_INTERVAL} --save_interval_step 500 --validation_interval_step 1000
"""


def command(ranks: int, folder: str) -> list[str]:
    prefix = launcher_command(ranks, f"{folder}/logs")
    return [*prefix, str(ROOT / "tools/train.py"), *SETTINGS.split(), "--output", folder]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20000)
    parser.add_argument("--ranks", type=int, default=1)
    options = parser.parse_args()
    tenths: list[list[tuple[int, int]]] = [[] for _ in range(10)]
    with tempfile.TemporaryDirectory() as folder:
        run = psutil.Popen(
            [*command(options.ranks, folder), "--train_num", str(options.steps)],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.DEVNULL,
        )
        while run.poll() is None:
            time.sleep(0.5)
            with suppress(FileNotFoundError, psutil.Error):
                step = LOG_INTERVAL * Path(folder, "metrics.jsonl").read_bytes().count(b"\n")
                family = [run, *run.children(recursive=True)]
                resident_bytes = sum(one.memory_info().rss for one in family)
                open_files = sum(one.num_fds() for one in family)
                if 0 < step < options.steps:
                    tenths[10 * step // options.steps].append((resident_bytes, open_files))
    if run.returncode or not all(tenths):
        raise SystemExit("FAILED: the run failed, or was too short to watch")

    print("up to step   resident MiB   open files   (medians, all processes together)")
    resident = [statistics.median(size for size, _ in samples) / 2**20 for samples in tenths]
    for number, samples in enumerate(tenths):
        files = statistics.median(count for _, count in samples)
        print(f"{(number + 1) * options.steps // 10:10}   {resident[number]:12.1f}   {files:10.0f}")
    # The first tenth holds the first validation and the first save, which each load something once.
    growth = resident[-1] / resident[1] - 1
    print(f"growth from the second tenth to the last: {growth:+.2%}")
    if growth > ALLOWED_GROWTH:
        raise SystemExit(f"FAILED: more than {ALLOWED_GROWTH:.0%}")


if __name__ == "__main__":
    main()
