"""Tune a model on half of ORL's people and score the other half, beside the same run from random weights.

python benchmarks/transfer.py PRETRAINED orl [--swap] [FLAGS OF THE RUNS]
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np

from plsc.checkpoint import open_checkpoint
from plsc.commands import run

FIGURES = ("map", "tar@0.001", "tar@0.01", "rank1")


def scores(output: Path, *flags: str) -> list[list[float]]:
    """Before the first step, and after the last."""
    with contextlib.redirect_stdout(io.StringIO()):
        assert (
            run("train", ["--config_file=finetune", "--holdout_share=0", f"--output={output}", *flags]) == 0
        )
    records = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [
        [record["validation"]["scored"][name] for name in FIGURES] for record in (records[0], records[-1])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("pretrained")
    parser.add_argument("orl", type=Path)
    parser.add_argument("--swap", action="store_true", help="tune on people 21 to 40, to choose settings")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no_scratch", action="store_true")
    options, flags = parser.parse_known_args()
    architecture = open_checkpoint(options.pretrained).architecture
    network = [
        f"--{name}={getattr(architecture, name)}" for name in ("backbone", "embedding_size", "image_size")
    ]
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(1, 41):
            link = Path(scratch, "tuned" if (number <= 20) != options.swap else "scored", f"s{number}")
            link.parent.mkdir(exist_ok=True)
            link.symlink_to((options.orl / f"s{number}").resolve())
        flags += [
            f"--data_dir={scratch}/tuned",
            f"--val_dir={scratch}",
            "--val_targets=scored",
            "--num_workers=0",
        ]
        flags += ["--validation_interval_step=100000"]
        starts = {"tuned": [f"--pretrained={options.pretrained}"]}
        if not options.no_scratch:
            starts["from scratch"] = [
                *network,
                "--center_init=random",
                "--backbone_lr_scale=1",
                "--validate_first=True",
            ]
        print(f"{'':<22}", *(f"{name:>10}" for name in FIGURES))
        for name, start in starts.items():
            runs = np.array(
                [
                    scores(Path(scratch, f"{name}{seed}"), f"--seed={seed}", *flags, *start)
                    for seed in range(options.seeds)
                ]
            )
            rows = {"before": runs[0, 0]} if name == "tuned" else {}
            rows |= {f"{name}, seed {seed}": each[1] for seed, each in enumerate(runs)} | {
                f"{name}, mean": runs[:, 1].mean(0)
            }
            for label, row in rows.items():
                print(f"{label:<22}", *(f"{100 * value:>10.1f}" for value in row), flush=True)


if __name__ == "__main__":
    main()
