"""The weights before the first step: a checkpoint's, or pretrained ones with centres from the data."""

from collections.abc import Iterator

import numpy as np

from plsc import scope
from plsc.backbones import norm_statistics
from plsc.backbones.registry import PROJECTION
from plsc.checkpoint import Checkpoint, restoring
from plsc.checkpoint.agreement import on_every_rank
from plsc.checkpoint.restoring import Heartbeat
from plsc.convert import Foreign
from plsc.data import Dataset, hashing
from plsc.evaluation import Embedder
from plsc.evaluation.embedding import unit_rows
from plsc.head.store import CenterStore
from plsc.preprocessing import Preprocessing
from plsc.process import using_paddle
from plsc.settings import Settings
from plsc.settings.groups import OptimizerSettings
from plsc.training.output import recorded
from plsc.training.program import TrainingProgram
from plsc.training.reporting.console import Console
from plsc.training.resolving import ResolvedRun

_IMAGES_FOR_NORMS = 256
_IMAGES_FOR_CHECK = 4
_IMAGES_A_CLASS = 10
_CLASSES_AT_ONCE = 1024
_NOT_THE_RUNS = ("resume", "checkpoint_dir", "output", "verbose")
# Changing one of these adds state or drops some, so that a resume cannot expect every tensor.
_STATEFUL = {
    "fp16",
    "amp_dtype",
    "use_dynamic_loss_scaling",
    "loss",
    "extra_loss",
    "accumulate_steps",
    "momentum",
}


@using_paddle()
def resume(
    checkpoint: Checkpoint,
    settings: Settings,
    program: TrainingProgram,
    console: Console,
    heartbeat: Heartbeat,
) -> None:
    before = checkpoint.settings
    changes = {
        name: f"{name} {before[name]} -> {value}"
        for name, value in recorded(settings).items()
        if before.get(name, value) != value and name not in _NOT_THE_RUNS
    }
    state = checkpoint.manifest.state.read(checkpoint.path)
    variables = program.state_variables
    lagging = program.tables.take_from(state)
    if changes.keys() & _STATEFUL:
        variables = {name: name for name in variables.keys() & state.keys()}
        state = {name: state[name] for name in variables}
    restoring.restore_tensors(
        checkpoint, program.constants | checkpoint.backbone_weights(), program.backbone_variables
    )
    restoring.restore_tensors(checkpoint, state, variables)
    # Rows that lag behind can be caught up only under the optimizer settings that left them behind.
    if not changes.keys() & OptimizerSettings.model_fields:
        program.tables.restore(lagging)
    restoring.restore_centers(checkpoint, program.head.store, heartbeat)
    console.say(f"resumed from {checkpoint.path} at step {checkpoint.step}")
    if changes:
        console.say(f"changed since then: {'; '.join(changes.values())}")


def start(
    run: ResolvedRun, program: TrainingProgram, embed: Embedder, console: Console, heartbeat: Heartbeat
) -> None:
    """Call on every rank."""
    settings = run.settings
    dataset = run.dataset
    inherited = run.data.inherited_centers
    names = program.backbone_variables

    def batches() -> Iterator[np.ndarray]:
        """Batches of a random sample, which is the same on all ranks."""
        places = np.arange(min(_IMAGES_FOR_NORMS, len(dataset)))
        indices = hashing.shuffled(hashing.stream("norms", settings.seed), places, len(dataset))
        for part in np.array_split(indices, max(len(indices) // settings.batch_size, 1)):
            heartbeat()
            _, images = _readable(dataset, part, settings)
            if len(images):
                yield images

    if source := run.pretrained:

        @using_paddle()
        def load() -> None:
            load_backbone(source, settings, program, batches())
            if inherited is not None:
                restoring.inherit_centers(source, inherited, program.head.store, heartbeat)

        on_every_rank(load, "load pretrained")
        console.say(f"backbone from {source.path}")
        if source.architecture.embedding_size != settings.embedding_size:
            console.say(f"a new projection makes embeddings of {settings.embedding_size} dimensions")
        norms_train = not settings.freeze_batch_norm and not settings.freeze_backbone
        if norms_train:
            count = norm_statistics.fit_placeholders(run.architecture, names, batches)
            if count:
                console.note(f"{count} batch norms that the weights lack were fitted to the data")
    elif settings.freeze_backbone and run.architecture.is_built_in:
        console.warn("freeze_backbone without pretrained: the backbone keeps its random initial values")
    if settings.center_init == "mean":
        console.say("new centres start from their classes' mean embeddings")
        with norm_statistics.as_in_training(run.architecture, settings, names, batches):
            on_every_rank(
                lambda: center_on_means(settings, dataset, embed, program.head.store, inherited),
                "embed the data",
            )


def load_backbone(
    source: Checkpoint | Foreign, settings: Settings, program: TrainingProgram, batches: Iterator[np.ndarray]
) -> None:
    """A translated network is checked on the first of `batches`, if there is one."""
    if isinstance(source, Foreign) and source.check:
        weights = source.backbone_weights(next((images[:_IMAGES_FOR_CHECK] for images in batches), None))
    else:
        weights = source.backbone_weights()
    weights = program.constants | weights
    if source.architecture.embedding_size != settings.embedding_size:
        weights.pop(PROJECTION, None)
        if name := program.backbone_variables.get(PROJECTION):
            weights[PROJECTION] = scope.read(name)
    restoring.restore_tensors(source, weights, program.backbone_variables)


def center_on_means(
    settings: Settings, dataset: Dataset, embed: Embedder, store: CenterStore, inherited: np.ndarray | None
) -> None:
    """Each of this rank's classes gets the direction of its mean embedding, unless it is `inherited`."""
    for start in store.classes[::_CLASSES_AT_ONCE]:
        stop = min(start + _CLASSES_AT_ONCE, store.classes.stop)
        if inherited is None:
            classes = np.arange(start, stop)
        else:
            classes = start + np.flatnonzero(inherited[start:stop] < 0)
        indices = dataset.some_images_of(classes, _IMAGES_A_CLASS)
        sums = np.zeros((stop - start, settings.embedding_size), np.float32)
        for labels, embeddings in embedded_batches(settings, dataset, embed, indices):
            np.add.at(sums, labels - start, unit_rows(np.nan_to_num(embeddings, posinf=0, neginf=0)))
        centers = store.current(start, stop)["centers"]
        seen = sums.any(axis=1)
        directions = unit_rows(sums[seen])[:, None]
        if settings.sub_centers > 1:
            # Sub-centres keep their small random initial values as well, or they could never part.
            centers[seen] += directions
        else:
            centers[seen] = directions
        store.assign(start, {"centers": centers})


def embedded_batches(
    settings: Settings, dataset: Dataset, embed: Embedder, indices: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labels and the embeddings of those of these images that can be read."""
    for at in range(0, len(indices), settings.batch_size):
        read, images = _readable(dataset, indices[at : at + settings.batch_size], settings)
        if len(read):
            yield dataset.labels_of(read), embed(images)


def _readable(dataset: Dataset, indices: np.ndarray, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    return dataset.images.readable(indices, settings.image_size, Preprocessing.of(settings).resizing)
