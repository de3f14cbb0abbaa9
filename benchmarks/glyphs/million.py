"""The recipe `words` on two ranks, stopped once and resumed, and scored against the whole gallery."""

import argparse
import time
from pathlib import Path

from benchmarks.glyphs.runs import RawPixels, error, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data", type=Path, help="the folder of `plsc dataset words`")
    parser.add_argument("output", type=Path)
    parser.add_argument("--stop_after", type=float, default=10, help="minutes")
    given, more = parser.parse_known_args()
    flags = [
        "--config_file=words",
        f"--data_dir={given.data}",
        "--val_targets=unseen",
        "--resume=True",
        *more,
    ]
    deadline = time.time() + 60 * given.stop_after
    runs = [train(given.output, flags, ranks=2, stop=lambda: time.time() > deadline)]
    stopped = list(runs[0].saved().values())[-1].name
    runs.append(train(given.output, flags, ranks=2))
    print(f"stopped at {stopped}; {sum(run.seconds for run in runs) / 60:.1f} minutes in all")
    print(f"peak of a rank: {max(run.peak_gib for run in runs):.2f} GiB")
    print(runs[-1].records()[-1]["validation"]["unseen"])
    print(f"rank-1 of raw pixels: {100 - error(RawPixels((16, 64)), given.data):.2f}%")


if __name__ == "__main__":
    main()
