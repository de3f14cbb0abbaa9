"""What a run starts from, and whether its settings and data agree with that. Imports no Paddle."""

from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint, DamagedCheckpoint, open_checkpoint
from plsc.checkpoint.folder import newest_first
from plsc.checkpoint.reading import candidates
from plsc.convert import Foreign, open_foreign
from plsc.data import Dataset
from plsc.errors import UserError
from plsc.settings import Settings
from plsc.training.fitting import fitted

# With the architecture, these decide which tensors a run has and what they mean.
_FIXED = ("sub_centers", "optimizer", "freeze_backbone", "freeze_layers", "freeze_batch_norm")


def resumable(settings: Settings) -> list[Path]:
    """The checkpoints that `resume` may continue from, in the order to try them."""
    if not settings.resume:
        return []
    output = settings.output_folder
    own = newest_first(output)
    if not settings.checkpoint_dir:
        return own
    named = Path(settings.checkpoint_dir)
    if own and named.resolve() in [path.resolve() for path in own[1:]]:
        raise UserError(
            f"checkpoint_dir {named} is older than {own[0]}: to go back to it, choose another --output"
        )
    if own or named.resolve() == output.resolve():
        return own
    if not (found := candidates(named)):
        raise UserError(
            f"checkpoint_dir {named} {'holds no checkpoint' if named.exists() else 'does not exist'}"
        )
    return found


def settle(settings: Settings, dataset: Dataset) -> Settings:
    """Take the architecture from the starting checkpoint where it is not set, and refuse any conflict."""
    paths = resumable(settings)
    for path in paths:
        # Damage is reported later, once, when the ranks have checked every file.
        with suppress(DamagedCheckpoint):
            checkpoint = Checkpoint(path)
            settings = _with_architecture(settings, checkpoint.architecture)
            refuse_conflicts(settings, dataset, checkpoint)
            break
    if settings.pretrained and not paths:
        source = open_pretrained(settings.pretrained)
        settings = _with_architecture(settings, source.architecture)
        fixed = asdict(source.architecture)
        if isinstance(source, Foreign):  # Its file does not say what it was fed, so the settings may.
            fixed = {name: fixed[name] for name in ("backbone", "embedding_size")}
        _refuse_differences(settings, fixed, f"pretrained {source.path}")
    return fitted(settings, dataset)


def open_pretrained(run: str) -> Checkpoint | Foreign:
    try:
        return open_checkpoint(run) if candidates(Path(run)) else open_foreign(Path(run))
    except UserError as error:
        raise UserError(f"pretrained: {error}") from error


def refuse_conflicts(settings: Settings, dataset: Dataset, checkpoint: Checkpoint) -> None:
    source = f"checkpoint {checkpoint.path}"
    advice = "; to fine-tune from it, give it as --pretrained, with another --output"
    _refuse_differences(settings, asdict(checkpoint.architecture), source)
    fixed = {name: value for name, value in checkpoint.settings.items() if name in _FIXED}
    _refuse_differences(settings, fixed, source, advice)
    if dataset.num_classes != checkpoint.num_classes:
        subject = "num_classes is" if settings.num_classes else "data_dir gives num_classes"
        raise UserError(f"{subject} {dataset.num_classes}, but {source} has {checkpoint.num_classes}{advice}")
    saved = checkpoint.manifest.data_marks
    differs = saved and any(saved.get(kind, mark) != mark for kind, mark in dataset.marks.items())
    if differs or dataset.fingerprint != checkpoint.manifest.data_fingerprint:
        subject = "use_synthetic_dataset gives" if settings.use_synthetic_dataset else "data_dir holds"
        raise UserError(f"{subject} other images or labels than {source} was trained on{advice}")


def changed_settings(settings: Settings, checkpoint: Checkpoint) -> dict[str, str]:
    """What has changed since the checkpoint and may, each in words."""
    now, before = recorded(settings), checkpoint.settings
    return {
        name: f"{name} {before[name]} -> {value}"
        for name, value in now.items()
        if before.get(name, value) != value and name not in ("resume", "checkpoint_dir", "output", "verbose")
    }


def recorded(settings: Settings) -> dict[str, Any]:
    """The settings as a checkpoint keeps them, to be read from any working folder."""
    values = settings.model_dump(mode="json")
    for name in ("data_dir", "val_dir"):
        values[name] = [str(Path(path).absolute()) for path in values[name]]
    return values


def _with_architecture(settings: Settings, architecture: Architecture) -> Settings:
    saved = asdict(architecture) | {
        name: list(getattr(architecture, name)) for name in ("input_mean", "input_std")
    }
    return settings.model_copy(
        update={name: saved[name] for name in saved.keys() - settings.model_fields_set}
    )


def _refuse_differences(settings: Settings, saved: dict[str, Any], source: str, advice: str = "") -> None:
    own = {**dict(settings), **asdict(settings.architecture)}
    for name, value in saved.items():
        if own[name] != value:
            raise UserError(f"{name} is {own[name]}, but {source} has {value}{advice}")
