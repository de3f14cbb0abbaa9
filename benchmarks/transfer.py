"""Score a model before tuning, after the `finetune` recipe, and after the same steps from random weights.

python benchmarks/transfer.py PRETRAINED TRAINING_SET SCORED_SET [FLAGS OF THE RUNS]

`prepare_data.py few_characters` and `few_faces` make the sets. The score is a pair list's accuracy, or the
mAP of a folder of classes.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np

import plsc
from plsc import logs
from plsc.checkpoint import open_checkpoint
from plsc.commands import run
from plsc.settings.values import shown_size

with logs.keeping_the_root_logger():
    from plsc.training.validator import Validator


def trained(output: Path, *flags: str) -> Path:
    usual = ["--config_file=finetune", "--holdout_share=0", "--num_workers=0", "--validate_first=False"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert run("train", [*usual, f"--output={output}", *flags]) == 0
    return output


def from_scratch(like: Path) -> list[str]:
    """The flags for that run's network, at the full learning rate."""
    own = open_checkpoint(like).architecture
    return [
        *(f"--backbone={own.backbone}", f"--backbone_args={json.dumps(own.backbone_args)}"),
        *(f"--embedding_size={own.embedding_size}", f"--image_size={shown_size(own.image_size)}"),
        *("--center_init=random", "--backbone_lr_scale=1"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("pretrained")
    parser.add_argument("training", type=Path)
    parser.add_argument("scored", type=Path)
    parser.add_argument("--image_size", type=int)
    parser.add_argument("--landmarks", help="also score the set aligned, which is a face model's old domain")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--no_scratch", action="store_true")
    given, flags = parser.parse_known_args()
    flags += [
        f"--data_dir={given.training}",
        *([f"--image_size={given.image_size}"] if given.image_size else []),
    ]

    def score(source: str | Path) -> list[float]:
        model = plsc.load(source, mirror=False, image_size=given.image_size)
        summaries = [
            plsc.evaluate(model, given.scored, landmarks=each)
            for each in dict.fromkeys([None, given.landmarks])
        ]
        return [100 * each[Validator.headline(each)] for each in summaries]

    def show(name: str, scores: list[list[float]]) -> None:
        columns = (f"{each.mean():.1f} ({each.min():.1f} to {each.max():.1f})" for each in np.array(scores).T)
        print(f"{name}: {', aligned '.join(columns)}", flush=True)

    show("before", [score(given.pretrained)])
    with tempfile.TemporaryDirectory() as folder:
        for name in ("tuned", "from scratch")[: 2 - given.no_scratch]:
            start = (
                [f"--pretrained={given.pretrained}"]
                if name == "tuned"
                else from_scratch(Path(folder, "tuned0"))
            )
            scores = [
                score(trained(Path(folder, f"{name}{seed}"), f"--seed={seed}", *flags, *start))
                for seed in range(given.seeds)
            ]
            show(name, scores)


if __name__ == "__main__":
    main()
