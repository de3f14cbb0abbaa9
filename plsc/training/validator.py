"""Validation during training, with the weights where they lie."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from plsc.backbones.embedder import ScopeEmbedder
from plsc.backbones.graph import Graph
from plsc.backbones.lookups import OutsideTable
from plsc.backbones.own_layer import blaming
from plsc.checkpoint.manifest import FORMAT_VERSION
from plsc.checkpoint.ranking import Summaries
from plsc.data import Batch, Hints, ImageSource
from plsc.data.checking import TrainingImages, checked_held_out
from plsc.data.dataset import StoredDataset
from plsc.data.left_out import report_left_out
from plsc.data.validation_sets import NoSuchSet
from plsc.errors import UserError
from plsc.evaluation import AllPairsTarget, Options, Target, open_target
from plsc.evaluation.embedding import unit_rows
from plsc.training.program import TrainingProgram, layout_of
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun

_PROJECTED_CLASSES = 16
_PROJECTED_PER_CLASS = 8
_LAYOUT_TOLERANCE = 0.02  # A GPU rounds each layout's convolutions differently.


class EvaluationCopy:
    """An `Embedder` of the weights in training. What the Layer raises comes as a `UserError`."""

    def __init__(self, run: ResolvedRun, program: TrainingProgram, heartbeat: Callable[[], None]) -> None:
        self._run = run
        architecture = run.architecture
        self._architecture = architecture
        self.image_size = architecture.image_size
        self.embedding_size = architecture.embedding_size
        self.network: bytes | None = None  # for checkpoints, of a user's Layer
        self.obstacle: str | None = None  # why a user's Layer has none
        self.works = architecture.is_built_in
        self._program = program
        self._heartbeat = heartbeat
        self._embedder: ScopeEmbedder | None = None

    def try_out(self, is_needed: bool, console: Console) -> None:
        """Call it before the first step, so that a user's Layer that cannot be validated is refused early."""
        if self.works:
            return
        images = self._architecture.preprocessing.examples(2)
        with suppress(UserError):  # It is tried again below.
            self._built()
        self._refuse_outside_tables(self._run.dataset.images)
        try:
            embeddings = self(images)
            self.works = True
            self.network = self._built().graph.dump()
        except UserError as error:
            if is_needed and not self.works:
                raise
            self.obstacle = str(error)
            console.warn(f"{error}. So checkpoints hold its weights alone, and using one needs --backbone")
        layout = layout_of(self._run.settings)
        if self.works and layout != "NCHW":
            self._check_layout(layout, images, embeddings)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        self._heartbeat()
        with blaming(f"backbone {self._architecture.backbone}", "in evaluation mode"):
            return self._built()(images)

    def check(self, batch: Batch) -> None:
        if self._embedder and self._architecture.input_array:
            self._embedder.check(batch.images, "an item of the data, or what `transform` made of it,")

    def close(self) -> None:
        if self._embedder:
            self._embedder.workspace.close()

    def _refuse_outside_tables(self, images: ImageSource) -> None:
        kind = self._architecture.input_array
        if not kind or not self._embedder:
            return
        check = self._embedder.check
        try:
            check(np.stack([np.full(kind.shape, end, kind.dtype) for end in (kind.low, kind.high)]))
        except OutsideTable:  # Only now is it worth reading all items again.
            for index in range(len(images)):
                self._heartbeat()
                check(images.load([index], 1), images.describe(index))

    def _check_layout(self, layout: str, images: np.ndarray, expected: np.ndarray) -> None:
        """Validation and checkpoints use NCHW, so it must be the function that trains."""
        architecture = self._architecture
        graph = Graph.build(architecture, layout=layout)
        found = ScopeEmbedder(architecture, self._program.backbone_variables, graph=graph)(images)
        if np.linalg.norm(found - expected) > _LAYOUT_TOLERANCE * np.linalg.norm(expected):
            raise UserError(
                f"backbone {architecture.backbone} gives other embeddings with data_format {layout} than "
                "with NCHW, in which it is validated and stored. `forward` receives NCHW images: transpose "
                "them first, and transpose back before flattening. Or give --data_format NCHW"
            )

    def _built(self) -> ScopeEmbedder:
        if not self._embedder:
            names = self._program.backbone_variables
            plan = self._program.plan
            self._embedder = ScopeEmbedder(self._architecture, names, plan.native if plan else ())
        return self._embedder


class Validator:
    def __init__(
        self,
        run: ResolvedRun,
        targets: dict[str, Target],
        program: TrainingProgram,
        copy: EvaluationCopy,
        console: Console,
    ) -> None:
        self.targets = targets
        self.copy = copy
        self._dataset = run.dataset
        self._program = program
        self._console = console
        settings = run.settings
        takes = run.preprocessing
        self.options = Options(
            takes.mirror,
            settings.batch_size,
            tuple(settings.fars),
            tuple(settings.top_k),
            resizing=takes.resizing,
            array=takes.array,
        )

    def evaluate(self, step: int) -> Summaries:
        """Call on every rank."""
        self._program.share_statistics()
        summaries = {}
        for name, target in self.targets.items():
            try:
                result = target.evaluate(self.copy, self.options)
            except UserError as error:
                # Raised on all ranks alike. One broken validation image should not end days of training.
                self._console.warn(f"step {step}: {name} was not validated: {error}")
                continue
            self._console.say(f"step {step}: {name}\n{result.describe()}")
            summaries[name] = result.summary
        return summaries

    def projection(self) -> tuple[np.ndarray, list[str]]:
        """Embeddings and labels of a few training images from a few classes."""
        dataset = self._dataset
        batch = self.options.batch_size
        # A class's images lie together, so each of these runs is mostly one class.
        starts = np.arange(_PROJECTED_CLASSES) * len(dataset) // _PROJECTED_CLASSES
        indices = np.unique((starts[:, None] + np.arange(_PROJECTED_PER_CLASS)) % len(dataset))
        indices, images = dataset.images.readable(indices, self.copy.image_size, self.options.resizing)
        rows = np.concatenate([self.copy(images[at : at + batch]) for at in range(0, len(images), batch)])
        labels = [dataset.class_names[class_id] for class_id in dataset.labels_of(indices).tolist()]
        return unit_rows(np.nan_to_num(rows, posinf=0, neginf=0)), labels


def open_targets(run: ResolvedRun, console: Console) -> dict[str, Target]:
    settings = run.settings
    dataset = run.dataset
    if not settings.do_validation_while_train:
        return {}
    targets: dict[str, Target] = {}
    training = TrainingImages(
        dataset if isinstance(dataset, StoredDataset) and settings.data is None else None
    )
    if dataset.held_out and settings.data is None:
        targets["held_out"] = AllPairsTarget(checked_held_out(dataset.held_out, training))
    elif dataset.held_out:
        report_left_out("held_out", dataset.held_out.left_out)
        targets["held_out"] = AllPairsTarget(dataset.held_out)
    if run.resumed and run.resumed.manifest.scores and "layout" not in run.resumed.settings:
        console.warn(
            "validation now follows a set's splits and cameras, so scores may not compare with earlier ones"
        )
    hints = Hints.of(
        settings,
        split=tuple(settings.val_split),
        is_in_training=True,
        is_beside_training_data=not settings.val_dir,
    )
    are_named = "val_targets" in run.sources
    absent = []
    for name in settings.val_targets:
        try:
            target = open_target(settings.val_dir or settings.data_dir, name, hints, training)
            if isinstance(target, AllPairsTarget) and not are_named:
                raise UserError(
                    f"val_targets: {name} is a set of classes without a pair list; "
                    "name it to score all its pairs"
                )
            targets[name] = target
        except UserError as error:
            # The default names are what a face set usually comes with. Nobody asked for them.
            if isinstance(error, NoSuchSet) and not are_named:
                absent.append(name)
            elif not are_named:
                console.say(f"skipping a default validation set: {error}")
            elif _was_accepted_earlier(run, name, error):
                console.warn(f"{name} is no longer validated: {error}")
            else:
                raise
    if absent and not targets:
        console.say("there is no validation set; to score the model, set holdout_share or val_targets")
    elif absent and not dataset.held_out:
        console.say(f"skipping the default validation sets that are not there: {', '.join(absent)}")
    return targets


def _was_accepted_earlier(run: ResolvedRun, name: str, error: UserError) -> bool:
    """A run that an earlier release began goes on, though that release asked less of a validation set."""
    if not run.resumed or run.resumed.manifest.began_in == FORMAT_VERSION or isinstance(error, NoSuchSet):
        return False
    return name in run.resumed.settings.get("val_targets", ())
