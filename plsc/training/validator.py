"""Validation during training, with the weights where they lie."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plsc.data.formats.pairs import NoSuchSet
from plsc.errors import UserError
from plsc.evaluation import AllPairsTarget, Options, Target, open_target
from plsc.evaluation.embedding import unit_rows
from plsc.training.evaluation_copy import EvaluationCopy
from plsc.training.model import Model
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun
from plsc.training.watched import WatchedEmbedder

Summaries = dict[str, dict[str, float | None]]

# What ranks checkpoints, for a pair set, a folder of classes or a re-identification set, and IJB.
_HEADLINES = ("accuracy", "map", "tar@0.0001", "tar@")
_PROJECTED_CLASSES, _PROJECTED_PER_CLASS = 16, 8


class Validator:
    def __init__(self, run: ResolvedRun, console: Console, heartbeat: Callable[[], None]) -> None:
        self._settings, self._dataset, self._console, self._heartbeat = (
            run.settings,
            run.dataset,
            console,
            heartbeat,
        )
        self.targets = open_targets(run, console)

    def attach(self, model: Model) -> None:
        """Before the first step, so that a Layer which cannot be validated is refused then."""
        self.copy = copy = EvaluationCopy(self._settings, model, bool(self.targets), self._console)
        self.embedder = WatchedEmbedder(copy, self._heartbeat)

    def evaluate(self, model: Model, step: int) -> Summaries:
        """Call on every rank."""
        model.share_statistics()
        settings = self._settings
        options = Options(
            settings.random_mirror,
            settings.batch_size,
            tuple(settings.fars),
            tuple(settings.top_k),
            resize_filter=settings.resize_filter,
            array=settings.input_array,
        )
        summaries = {}
        for name, target in self.targets.items():
            try:
                result = target.evaluate(self.embedder, options)
            except UserError as error:
                # Raised on all ranks alike. One broken validation image should not end days of training.
                self._console.warn(f"step {step}: {name} was not validated: {error}")
                continue
            self._console.say(f"step {step}: {name}\n{result.describe()}")
            summaries[name] = result.summary
        return summaries

    def scores(self, summaries: Summaries) -> dict[str, float]:
        """One figure for each set; none if a set has none, since a part does not compare with the whole."""
        figures = {name: self.headline(summaries.get(name, {})) for name in self.targets}
        scores = {name: summaries[name][key] or 0.0 for name, key in figures.items() if key}
        return scores if len(scores) == len(figures) else {}

    def error(self, summaries: Summaries) -> float:
        """The standard error of the sum of `scores`."""
        return math.hypot(*(each.get(f"std_{self.headline(each)}") or 0.0 for each in summaries.values()))

    @staticmethod
    def headline(summary: dict[str, float | None]) -> str | None:
        is_identification = "probes" in summary and "cameras" not in summary
        keys = (
            key
            for headline in (("rank",) if is_identification else _HEADLINES)
            for key in summary
            if key.startswith(headline)
        )
        return next((key for key in keys if summary[key] is not None), None)

    def projection(self) -> tuple[np.ndarray, list[str]]:
        """Embeddings and labels of a few training images from a few classes."""
        dataset, size = self._dataset, self._settings.image_size
        # A class's images lie together, so each of these runs is mostly one class.
        starts = np.arange(_PROJECTED_CLASSES) * len(dataset) // _PROJECTED_CLASSES
        indices = np.unique((starts[:, None] + np.arange(_PROJECTED_PER_CLASS)) % len(dataset))
        indices, images = dataset.images.readable(indices, size, self._settings.resize_filter)
        embed, batch = self.embedder, self._settings.batch_size
        rows = np.concatenate([embed(images[at : at + batch]) for at in range(0, len(images), batch)])
        labels = [dataset.class_names[class_id] for class_id in dataset.labels_of(indices).tolist()]
        return unit_rows(np.nan_to_num(rows, posinf=0, neginf=0)), labels


def open_targets(run: ResolvedRun, console: Console) -> dict[str, Target]:
    settings, dataset = run.settings, run.dataset
    targets: dict[str, Target] = {"held_out": AllPairsTarget(dataset.held_out)} if dataset.held_out else {}
    if not settings.do_validation_while_train:
        return {}
    absent = []
    for name in settings.val_targets:
        try:
            target = _open_target(run, name)
            if isinstance(target, AllPairsTarget) and "val_targets" not in settings.model_fields_set:
                raise UserError(
                    f"val_targets: {name} is a set of classes without a pair list; name it to score all its "
                    "pairs"
                )
            targets[name] = target
        except UserError as error:
            # The default names are what a face set usually comes with. Nobody asked for them.
            if "val_targets" in settings.model_fields_set:
                raise
            if isinstance(error, NoSuchSet):
                absent.append(name)
            else:
                console.say(f"skipping a default validation set: {error}")
    if absent and not targets:
        console.say("there is no validation set; to score the model, set holdout_share or val_targets")
    elif absent and not dataset.held_out:
        console.say(f"skipping the default validation sets that are not there: {', '.join(absent)}")
    return targets


def _open_target(run: ResolvedRun, name: str) -> Target:
    folders = run.settings.val_dir or run.settings.data_dir
    try:
        return open_target(folders, name, run.hints)
    except UserError:
        if not run.hints.label_column:
            raise
        # That column may be the training set's alone.
        return open_target(folders, name, replace(run.hints, label_column=None))
