"""The weights that a run starts from, and the settings that come with them."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from plsc.backbones import Architecture
from plsc.checkpoint import Checkpoint, folder, open_checkpoint
from plsc.checkpoint.agreement import on_first_rank
from plsc.checkpoint.reading import candidates, newest_whole
from plsc.convert import Foreign, open_foreign
from plsc.convert.record import beyond_the_record
from plsc.errors import UserError
from plsc.preprocessing import INPUT_SETTINGS, MODEL_SETTINGS, with_preset
from plsc.settings import Layers, Level, Settings, default
from plsc.settings.groups import TeacherSettings
from plsc.settings.layers import LENGTHS, with_unit
from plsc.training import suggestions
from plsc.training.reporting.console import Console

ADVICE = "; to fine-tune from it, give it as --pretrained, with another --output"
# With the architecture, these decide which tensors a run has and what they mean.
_FIXED = (
    "sub_centers",
    "optimizer",
    "freeze_backbone",
    "freeze_layers",
    "freeze_batch_norm",
    "holdout_share",
)
# These acted at the start. A bundled recipe may have gained them since.
_OF_THE_START = ("follow_arcface_torch", "patch_masking", "pretrained")


def checkpoint_to_resume(
    settings: Settings, console: Console, heartbeat: Callable[[], None]
) -> Checkpoint | None:
    """The newest intact checkpoint. Call it on every rank."""
    output = settings.output_folder
    if not settings.resume:
        if settings.checkpoint_dir:
            console.say("checkpoint_dir is not used, because resume is False")
        return None
    paths = on_first_rank(
        lambda: list(map(str, _resumable(output, settings.checkpoint_dir))), f"list {output}"
    )
    if not paths:
        console.say(f"{output} holds no checkpoint yet: starting from step 0")
        return None
    checkpoint, reports = newest_whole(list(map(Path, paths)), heartbeat)
    for report in reports:
        console.warn(f"{report}; trying the one before it")
    return checkpoint


def _resumable(output: Path, checkpoint_dir: str | None) -> list[Path]:
    own = folder.newest_first(output)
    if not checkpoint_dir:
        return own
    named = Path(checkpoint_dir)
    if named.resolve() in [path.resolve() for path in own[1:]]:
        raise UserError(
            f"checkpoint_dir {named} is older than {own[0]}: to go back to it, choose another --output"
        )
    if own or named.resolve() == output.resolve():
        return own
    found = candidates(named)
    if not found:
        problem = "holds no checkpoint" if named.exists() else "does not exist"
        raise UserError(f"checkpoint_dir {named} {problem}")
    return found


def continue_from(checkpoint: Checkpoint, layers: Layers) -> None:
    """What was suggested stays as the checkpoint's run had it, and what may not change is refused."""
    source = f"checkpoint {checkpoint.path}"
    if not checkpoint.settings:
        raise UserError(f"{source} holds converted weights, and no run{ADVICE}")
    kept = {*suggestions.names(layers.settings), *TeacherSettings.model_fields}
    saved = {
        name: checkpoint.settings.get(name, default(name)) for name in (*kept, *_OF_THE_START, "train_unit")
    }
    before = Settings.model_validate(saved)
    saved |= {name: with_unit(getattr(before, name), before.train_unit) for name in LENGTHS}
    layers.add(Level.STORED, source, **{name: saved[name] for name in kept})
    asked = {
        name: saved[name] for name in _OF_THE_START if layers.is_given(name) and not layers.is_bundled(name)
    }
    _refuse_differences(layers.settings, asked, source, free=("pretrained",), advice=ADVICE)
    layers.add(Level.FORCED, source, **{name: saved[name] for name in _OF_THE_START})
    if layers.is_bundled("holdout_share"):
        layers.add(Level.FORCED, source, holdout_share=checkpoint.settings.get("holdout_share", 0))
    _take_network_of(checkpoint, layers)
    fixed = {name: checkpoint.settings[name] for name in _FIXED if name in checkpoint.settings}
    _refuse_differences(layers.settings, fixed, source, advice=ADVICE)


def open_pretrained(layers: Layers) -> Checkpoint | Foreign:
    settings = layers.settings
    path = Path(settings.pretrained or "")
    try:
        if candidates(path):
            best, _ = folder.best(path) or (path, None)
            checkpoint = open_checkpoint(best)
            preset = with_preset({"preprocessing": settings.preprocessing})
            beyond_the_record(preset, checkpoint.architecture, path)
            layers.add(Level.FORCED, layers.sources()["pretrained"], pretrained=str(checkpoint.path))
            _take_network_of(checkpoint, layers, checkpoint.architecture.adaptable)
            return checkpoint
        # Its file may not say what it was fed, so the settings may.
        given = {name: getattr(settings, name) for name in filter(layers.is_given, MODEL_SETTINGS)}
        foreign = open_foreign(path, **{name: value for name, value in given.items() if value is not None})
    except UserError as error:
        raise UserError(f"pretrained: {error}") from error
    source = f"pretrained {foreign.path}"
    architecture = foreign.architecture
    layers.add(Level.STORED, source, **architecture.settings())
    layers.add(
        Level.FORCED, source, **{name: getattr(foreign.preprocessing, name) for name in INPUT_SETTINGS}
    )
    _refuse_differences(layers.settings, architecture.settings(), source, architecture.adaptable)
    return foreign


def pin_the_teacher(layers: Layers, resumed: Checkpoint | None) -> None:
    """A run's folder means its best checkpoint, as it does for `pretrained`, and goes on meaning that one."""
    if not layers.settings.teacher:
        return
    given = Path(layers.settings.teacher)
    if not resumed:
        if best := folder.best(given):
            layers.restate(teacher=str(best[0]))
        return
    before = resumed.settings.get("teacher")
    if before and Path(before).parent.resolve() == given.resolve():
        if not Path(before).exists():
            raise UserError(
                f"this run's teacher was {before}, which is gone, as happens when that run trains on. Give a "
                f"copy of it as --teacher, or give {resumed.path} as --pretrained, with another --output"
            )
        layers.restate(teacher=before)


def _take_network_of(checkpoint: Checkpoint, layers: Layers, free: Collection[str] = ()) -> None:
    if not layers.is_given("backbone"):
        checkpoint.require_named(None)
    source = f"checkpoint {checkpoint.path}"
    architecture = checkpoint.architecture.settings()
    layers.add(Level.STORED, source, **architecture, **checkpoint.preprocessing.resizing._asdict())
    _refuse_differences(layers.settings, architecture, source, free)


def _refuse_differences(
    settings: Settings, saved: dict[str, Any], source: str, free: Collection[str] = (), advice: str = ""
) -> None:
    own = {**dict(settings), **Architecture.of(settings).settings()}
    for name, value in saved.items():
        if own[name] != value and name not in free:
            raise UserError(f"{name} is {own[name]}, but {source} has {value}{advice}")
