"""`plsc.evaluate`."""

import os
from collections.abc import Sequence
from typing import Any

from plsc.data import Hints
from plsc.data.formats.arrays import OwnItems
from plsc.data.landmarks import Landmarks
from plsc.distributed import job
from plsc.errors import UserError
from plsc.evaluation import AllPairsTarget, Target, open_target
from plsc.models.model import Model
from plsc.settings import checked, default
from plsc.settings.values import PathNames, as_paths


def evaluate(
    model: Model,
    target: str | os.PathLike[str] | Any,
    *,
    fars: Sequence[float] = (),
    top_k: Sequence[int] = tuple(default("top_k")),
    data_dir: PathNames | None = None,
    landmarks: PathNames | None = None,
    layout: str | None = None,
    label_column: str | int | None = None,
    class_depth: int | None = None,
    split: str | int | Sequence[str] = (),
    split_column: str | int | None = None,
    camera_column: str | int | None = None,
    gallery_model: Model | None = None,
) -> dict[str, float | None]:
    """Score a `Model` on one validation set, and return the scores that `plsc validation --json` prints for
    it.

    - `target` is the set's path, or its name in `data_dir`. It may also be `(array, label)` items, as
      `plsc.train` takes them. All pairs of those are then scored.
    - `gallery_model` is a second `Model`, which embeds the gallery or the first image of each pair.
    - The other keywords are the flags of `plsc validation` with the same names.
    """
    for name, given in {"model": model, "gallery_model": gallery_model or model}.items():
        if not isinstance(given, Model):
            raise UserError(f"{name} must come from plsc.load; it is {type(given).__name__}")
    options = model.options(
        gallery_model,
        fars=tuple(checked("fars", fars)),
        top_k=tuple(checked("top_k", top_k)),
        landmarks=Landmarks(as_paths(landmarks)) if landmarks else None,
    )
    hints = Hints(
        layout=layout,
        label_column=checked("label_column", label_column),
        class_depth=checked("class_depth", class_depth),
        split=tuple(checked("split", split)),
        split_column=checked("split_column", split_column),
        camera_column=checked("camera_column", camera_column),
        has_landmarks=bool(landmarks),
    )
    with job.alone():
        return _open(model, target, data_dir, hints).evaluate(model.embedder, options).summary


def _open(model: Model, target: Any, data_dir: PathNames | None, hints: Hints) -> Target:
    if isinstance(target, str | os.PathLike):
        return open_target(data_dir, os.fspath(target), hints)
    items = OwnItems(target, None)
    return AllPairsTarget(items.dataset(None, items.kind.is_rgb and not model.preprocessing.array))
