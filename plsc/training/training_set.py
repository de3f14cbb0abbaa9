"""The images that a run trains on: opened, merged, and without the classes that are held out."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint, lineage, migration
from plsc.checkpoint.lineage import Acquaintance
from plsc.checkpoint.manifest import Lineage
from plsc.convert import Foreign
from plsc.data import Dataset, GeneratedIdentities, Hints, holdout, merging, open_dataset
from plsc.data.dataset import StoredDataset
from plsc.data.formats.arrays import OwnItems
from plsc.data.formats.generated import GENERATED
from plsc.data.hints import Use
from plsc.data.left_out import report_left_out, unreported
from plsc.data.opening import open_unlabelled, refuse_unused, why_not_for_training
from plsc.errors import UserError
from plsc.settings import Layers, Level, Settings, default
from plsc.settings.groups import AugmentationSettings
from plsc.settings.values import image_size_of
from plsc.training.reporting.console import Console
from plsc.training.starting_point import ADVICE

MOST_EMPTY_CLASSES = 100_000_000
_FOR_IMAGES = {
    **{name: default(name) for name in (*AugmentationSettings.model_fields, "input_mean", "input_std")},
    "channel_order": default("channel_order"),
    "random_mirror": False,
}


@dataclass(frozen=True)
class TrainingSet:
    dataset: Dataset
    lineage: Lineage
    # For each class, the pretrained class whose centre it starts from, or -1.
    inherited_centers: np.ndarray | None = None


def open_fresh(layers: Layers, pretrained: Checkpoint | Foreign | None, console: Console) -> TrainingSet:
    """Call it on every rank."""
    hints = Hints.of(layers.settings, use=Use.TRAINING)
    stored = _open(layers, hints, console)
    settings = layers.settings
    checkpoint = pretrained if isinstance(pretrained, Checkpoint) else None
    earlier = checkpoint.lineage() if checkpoint else lineage.NOTHING
    if not isinstance(stored, StoredDataset):
        is_generated = bool(checkpoint and checkpoint.manifest.data_fingerprint.startswith(GENERATED))
        centers = _inherited_centers(
            settings, pretrained, _namesakes(stored, pretrained), is_generated, console
        )
        return TrainingSet(stored, earlier._replace(held_out=lineage.NOTHING.held_out), centers)
    if settings.data is None and not _is_unlabelled(stored, settings):
        _refuse_unlikely(stored, hints, layers)
    dataset, merged_ids = _merged(stored, settings, is_verified=False)
    if merged_ids is not None:
        console.say(f"{stored.num_classes - dataset.num_classes:,} classes are merged into others")
    known = Acquaintance(
        earlier, stored, merged_ids, _namesakes(dataset, pretrained), bool(settings.pretrained_centers)
    )
    held_out = _to_hold_out(dataset, layers, known, console)
    if len(held_out):
        had_files = bool(checkpoint and checkpoint.settings.get("data_dir"))
        if len(earlier.checksums) and had_files != bool(settings.data_dir):
            console.warn(
                "arrays cannot be compared with image files, so nothing shows that the held-out classes are "
                "new to the pretrained weights. If they are not, validate on val_targets"
            )
        dataset = holdout.hold_out(dataset, held_out)
    is_same = bool(checkpoint and checkpoint.was_trained_on(dataset)) or known.is_same_as_namesake()
    centers = _inherited_centers(settings, pretrained, known.namesakes, is_same, console)
    return TrainingSet(dataset, earlier if settings.dry_run else known.after_training(held_out), centers)


def _to_hold_out(dataset: StoredDataset, layers: Layers, known: Acquaintance, console: Console) -> np.ndarray:
    share = layers.settings.holdout_share
    if not share:
        return lineage.NOTHING.held_out
    is_new = known.is_new()
    chosen = holdout.choose(dataset, share, is_new, known.was_held_out)
    chosen = np.setdiff1d(chosen, known.seen_in_any_image(chosen))
    if len(chosen) > 1:
        return chosen
    reason = "the pretrained weights have been trained on all that could be scored"
    if is_new.all():
        reason = "holdout_share needs four classes or more, and two of them with two images or more"
        # A student needs no classes, and its recipe only offers to validate.
        if not layers.settings.teacher or not layers.is_bundled("holdout_share"):
            raise UserError(f"{reason}; set it to 0 to train on all")
    console.say(f"no class is held out: {reason}")
    return lineage.NOTHING.held_out


def open_again(layers: Layers, resumed: Checkpoint, console: Console) -> TrainingSet:
    """A resumed run's data, read in the way that gives the checkpoint's images. Call it on every rank."""
    outcomes: list[Dataset | UserError] = []
    readings = migration.readings(resumed) if layers.settings.data_dir else [({}, True)]
    for inferred, asks in readings:
        inferred = {name: value for name, value in inferred.items() if not layers.is_given(name)}
        hints = Hints.of(layers.settings.model_copy(update=inferred), use=Use.TRAINING, asks=asks)
        try:
            with unreported():
                stored = _open(layers, hints, console)
            found = _as_before(stored, layers.settings, resumed)
        except UserError as error:
            outcomes.append(error)
            continue
        if resumed.was_trained_on(found.dataset):
            layers.add(Level.STORED, f"checkpoint {resumed.path}", **inferred)
            report_left_out(", ".join(layers.settings.data_dir), getattr(stored, "left_out", ()))
            return found
        outcomes.append(found.dataset)
    outcome = next((each for each in outcomes if isinstance(each, Dataset)), outcomes[0])
    raise outcome if isinstance(outcome, UserError) else _other_data(layers.settings, outcome, resumed)


def _as_before(stored: Dataset, settings: Settings, resumed: Checkpoint) -> TrainingSet:
    earlier = resumed.lineage()
    if not isinstance(stored, StoredDataset):
        return TrainingSet(stored, earlier)
    dataset, _ = _merged(stored, settings, is_verified=True)
    if settings.holdout_share and not resumed.manifest.lineage:
        earlier = earlier._replace(
            held_out=migration.held_out(dataset, settings.holdout_share, settings.seed)
        )
    if len(earlier.held_out) > 1 and dataset.num_classes == resumed.num_classes:
        dataset = holdout.hold_out(dataset, earlier.held_out)
    return TrainingSet(dataset, earlier)


def _other_data(settings: Settings, dataset: Dataset, checkpoint: Checkpoint) -> UserError:
    source = f"checkpoint {checkpoint.path}"
    name = "data_dir" if settings.data is None else "data"
    if dataset.num_classes != checkpoint.num_classes:
        subject = "num_classes is" if settings.num_classes else f"{name} gives num_classes"
        return UserError(
            f"{subject} {dataset.num_classes}, but {source} has {checkpoint.num_classes}{ADVICE}"
        )
    subject = "use_synthetic_dataset gives" if settings.use_synthetic_dataset else f"{name} holds"
    return UserError(f"{subject} other images or labels than {source} was trained on{ADVICE}")


def _open(layers: Layers, hints: Hints, console: Console) -> Dataset:
    settings = layers.settings
    if settings.data is not None:
        dataset = _open_own_data(layers, console)
    elif settings.input_array:
        raise UserError(f"the pretrained weights take {settings.input_array}: give plsc.train such data")
    elif settings.use_synthetic_dataset:
        return GeneratedIdentities(settings.num_classes or 0)
    else:
        needs_no_labels = settings.teacher and not settings.label_file
        unlabelled = open_unlabelled(settings.data_dir) if needs_no_labels else None
        dataset = unlabelled or open_dataset(
            settings.data_dir, settings.label_file, settings.num_classes, hints
        )
    if dataset.num_classes - len(dataset.class_ids) > MOST_EMPTY_CLASSES:
        raise UserError(
            f"there are {dataset.num_classes:,} classes, of which only {len(dataset.class_ids):,} have "
            "images. Number the labels from 0, and leave num_classes out"
        )
    if _is_unlabelled(dataset, settings):
        console.say("the images have no labels, so the student learns from the teacher alone")
        layers.add(Level.FORCED, "the data", model_parallel=False, sample_ratio=1, holdout_share=0)
    return dataset


def _is_unlabelled(dataset: Dataset, settings: Settings) -> bool:
    return dataset.num_classes == 1 and bool(settings.teacher)


def _refuse_unlikely(dataset: StoredDataset, hints: Hints, layers: Layers) -> None:
    settings = layers.settings
    is_meant = settings.num_classes or hints.label_column or hints.class_depth
    if not is_meant and (problem := why_not_for_training(dataset)):
        raise UserError(problem)
    if not settings.val_dir and not layers.is_given("val_targets"):
        refuse_unused(hints, dataset)


def _open_own_data(layers: Layers, console: Console) -> StoredDataset:
    settings = layers.settings
    items = OwnItems(settings.data, settings.num_classes)
    kind = items.kind
    is_built_in = Architecture.of(settings).is_built_in
    if layers.has("input_array"):  # by the weights that the run starts from
        as_images = not settings.input_array
        fits = kind.is_rgb if as_images else kind == settings.input_array
        if not fits:
            wanted = settings.input_array or "images, as uint8 [height, width, 3]"
            raise UserError(f"data holds arrays of {kind}, but the pretrained weights take {wanted}")
    else:
        as_images = is_built_in and kind.is_rgb
    dataset = items.dataset(settings.num_classes, as_images)
    if len(dataset.class_ends) == 1 and not settings.teacher:
        raise UserError(f"every item of data has the label {dataset.class_ids[0]}")
    if as_images:
        if not layers.has("image_size"):
            layers.add(Level.SUGGESTED, "the data", image_size=kind.shape[:2])
        return dataset
    if is_built_in:
        if kind.dtype != "float32" or len(kind.shape) != 3 or kind.shape[0] != 3:
            raise UserError(
                f"data holds arrays of {kind}, but backbone {settings.backbone} takes "
                "uint8 [height, width, 3] or float32 [3, height, width]; give a backbone of your own"
            )
        layers.add(Level.FORCED, "the data", image_size=image_size_of(kind.shape[1:]))
    unused = [
        name for name, off in _FOR_IMAGES.items() if layers.is_given(name) and getattr(settings, name) != off
    ]
    if unused:
        console.say(f"not used, because the data is not images: {', '.join(sorted(unused))}")
    layers.add(Level.FORCED, "the data", **_FOR_IMAGES, input_array=kind)
    return dataset


def _merged(
    dataset: StoredDataset, settings: Settings, is_verified: bool
) -> tuple[StoredDataset, np.ndarray | None]:
    if not settings.merge_classes:
        return dataset, None
    return merging.merged(dataset, Path(settings.merge_classes), is_verified)


def _namesakes(dataset: Dataset, pretrained: Checkpoint | Foreign | None) -> np.ndarray:
    """For each class, the id of the pretrained class with the same label, or -1."""
    if not pretrained or not pretrained.num_classes:
        return np.broadcast_to(-1, dataset.num_classes)
    return dataset.class_names.positions_in(pretrained.class_names())


def _inherited_centers(
    settings: Settings,
    pretrained: Checkpoint | Foreign | None,
    namesakes: np.ndarray,
    is_same: np.ndarray | bool,
    console: Console,
) -> np.ndarray | None:
    shared = np.count_nonzero(namesakes >= 0)
    if not pretrained or not shared or settings.pretrained_centers is False:
        return None
    theirs = {
        "embedding_size": pretrained.architecture.embedding_size,
        "sub_centers": pretrained.settings.get("sub_centers", 1),
    }
    for name, value in theirs.items():
        if value != getattr(settings, name):
            console.say(
                f"the pretrained centres are not used: they have {name} {value}, "
                f"not {getattr(settings, name)}"
            )
            return None
    kept = namesakes if settings.pretrained_centers else np.where(is_same, namesakes, -1)
    if count := np.count_nonzero(kept >= 0):
        console.say(f"centres kept for the {count:,} labels that both sets have")
    if count < shared:
        console.say(
            f"{shared - count:,} labels get new centres, because nothing shows that they name the pretrained "
            "classes of the same label; if they do, give --pretrained_centers True"
        )
    return kept
