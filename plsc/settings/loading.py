"""Putting flags over a recipe, and saying in one line what is wrong with the result."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from plsc.data.generated import GENERATED
from plsc.errors import UserError
from plsc.options.values import Span
from plsc.settings.hints import hint
from plsc.settings.recipe import BUNDLED, Entry, Text, find_recipe, read_recipe
from plsc.settings.schema import Settings


def load_settings(config_file: str | None, given: Mapping[str, Text]) -> Settings:
    flags = {name: Entry(text, "command line") for name, text in given.items()}
    path = find_recipe(config_file) if config_file else None
    recipe = read_recipe(path) if path else {}
    _refuse_unknown(flags, (*Settings.model_fields, "config_file"))
    _refuse_unknown(recipe, tuple(Settings.model_fields))

    entries = {**recipe, **flags}
    values: dict[str, Any] = {name: entry.value for name, entry in entries.items()}
    settings = _validate(values, entries)
    if "train_unit" in flags and "train_unit" in recipe:
        unit = _validate({"train_unit": recipe["train_unit"].value}, recipe).train_unit
        values.update(_in_own_unit(settings, unit, recipe.keys() - flags.keys()))
    outdated = _about_replaced_data(settings, flags, path)
    if "loss" in recipe and str(recipe["loss"].value).lower() != settings.loss.lower():
        outdated |= {"margin1", "margin2", "margin3", "scale"}
    for name in outdated - flags.keys():
        values.pop(name, None)
    if "max_loss_scaling" not in entries:
        values["max_loss_scaling"] = max(settings.max_loss_scaling, settings.init_loss_scaling)
    if "data_format" not in entries and not (settings.fp16 and settings.amp_dtype == "float16"):
        values["data_format"] = "NCHW"  # In other types, Paddle transposes NHWC around each layer.
    if settings.output is None and path:
        values["output"] = f"output/{path.stem}"
    settings = _validate(values, entries)
    settings.check()
    return settings


def _in_own_unit(settings: Settings, unit: str, names: set[str]) -> dict[str, Any]:
    """A recipe's 25 epochs stay epochs under `--train_unit step`."""

    def pinned(span: Span) -> Span:
        return Span(span.count, span.unit or unit)

    lengths = {
        "warmup_num": pinned(settings.warmup_num),
        "train_num": pinned(settings.train_num),
        "decay_boundaries": [pinned(span) for span in settings.decay_boundaries],
    }
    return {name: value for name, value in lengths.items() if name in names}


def _about_replaced_data(settings: Settings, flags: dict[str, Entry], recipe: Path | None) -> set[str]:
    """The recipe's settings that describe its own data, when a flag has chosen other data."""
    if settings.use_synthetic_dataset and "use_synthetic_dataset" in flags:
        # Sets that were to be found beside the real data go with it.
        findable = settings.val_dir or "data_dir" in flags or settings.val_targets == [GENERATED]
        return set() if findable else {"val_targets"}
    if not settings.data_dir or "data_dir" not in flags:
        return set()
    if settings.use_synthetic_dataset:
        return {"use_synthetic_dataset", "num_classes", "val_targets"}
    return {"num_classes"} if recipe and recipe.resolve().parent == BUNDLED else set()


def _refuse_unknown(entries: dict[str, Entry], known: tuple[str, ...]) -> None:
    for name, entry in entries.items():
        if name not in known:
            raise UserError(f"{entry.where}: there is no setting {name!r}; {hint(name, known)}")


def _validate(values: dict[str, Any], entries: dict[str, Entry]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        entry = entries[name]
        if entry.value is None:
            raise UserError(f"{entry.where}: {name} needs a value") from None
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]
        raise UserError(f"{entry.where}: {name} is {entry.value!r}, but {problem}") from None
