"""Score a model before and after the `finetune` recipe, on its new domain and on its old one.

python benchmarks/transfer.py PRETRAINED TRAINING_SET SCORED_SET [FLAGS OF THE RUNS]

`prepare_data.py few_faces` makes a training set. The score is a pair list's accuracy, or the mAP of a folder
of classes.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np

import plsc
from plsc.checkpoint.ranking import deciding_score
from plsc.commands import run


def trained(output: Path, *flags: str) -> Path:
    usual = ["--config_file=finetune", "--holdout_share=0", "--num_workers=0", "--validate_first=False"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert run("train", [*usual, f"--output={output}", *flags]) == 0
    return output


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
    given, flags = parser.parse_known_args()
    flags.append(f"--data_dir={given.training}")
    if given.image_size:
        flags.append(f"--image_size={given.image_size}")

    def score(source: str | Path) -> list[float]:
        model = plsc.load(source, mirror=False, image_size=given.image_size)
        summaries = [plsc.evaluate(model, given.scored)]
        if given.landmarks is not None:
            summaries.append(plsc.evaluate(model, given.scored, landmarks=given.landmarks))
        return [100 * each[deciding_score(each)] for each in summaries]

    def show(name: str, scores: list[list[float]]) -> None:
        columns = (f"{each.mean():.1f} ({each.min():.1f} to {each.max():.1f})" for each in np.array(scores).T)
        print(f"{name}: {', aligned '.join(columns)}", flush=True)

    show("before", [score(given.pretrained)])
    with tempfile.TemporaryDirectory() as folder:
        flags.append(f"--pretrained={given.pretrained}")
        runs = (trained(Path(folder, str(seed)), f"--seed={seed}", *flags) for seed in range(given.seeds))
        show("tuned", list(map(score, runs)))


if __name__ == "__main__":
    main()
