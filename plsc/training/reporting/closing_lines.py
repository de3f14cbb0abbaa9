"""What a finished run says: how it compares with its start, which checkpoint to take, and what to do next."""

import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from plsc.checkpoint import folder
from plsc.settings import Settings

Scores = Mapping[str, float]


def closing_lines(
    settings: Settings, last: Path, figures: Mapping[str, str | None], before: Scores, after: Scores
) -> Iterator[str]:
    """`figures` names what each validation set's score is."""
    best, best_scores = folder.best(settings.output_folder) or (last, {})
    for name in (name for name in after if name in before and name in best_scores):
        yield (
            f"{name} {figures[name]}: {before[name]:.4f} before training, {after[name]:.4f} after, "
            f"{best_scores[name]:.4f} at the best checkpoint"
        )
    if best_scores and folder.step_of(best) == 0:
        yield (
            "training made the scores worse, so the best checkpoint has the original weights: lower "
            "backbone_lr_scale"
        )
    link = settings.output_folder / "best"
    if best_scores:
        yield f"the best checkpoint is {best}{f', also as {link}' if link.exists() else ''}"
    yield f"next: plsc export --checkpoint_dir {shlex.quote(str(best))} --output_dir model"
