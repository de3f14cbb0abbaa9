"""A run's settings in layers. The highest layer that has a value decides, and is recorded as its source."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

from pydantic import ValidationError

from plsc.errors import UserError
from plsc.settings.checking import FIELDS
from plsc.settings.hints import hint
from plsc.settings.recipe import BUNDLED, Entry, find_recipe, read_chain
from plsc.settings.schema import Settings
from plsc.settings.values import Span, families_in

LENGTHS = ("train_num", "warmup_num", "decay_boundaries")
_MARGINS = ("margin1", "margin2", "margin3", "scale")
_SOURCES_OF_DATA = ("data_dir", "label_file", "use_synthetic_dataset")


class Level(IntEnum):
    """The defaults lie below all of these."""

    SUGGESTED = 1  # by the data, the network, the teacher or other settings
    STORED = 2  # with the weights that the run starts or resumes from
    BUNDLED = 3  # a recipe of ours
    GIVEN = 4  # the user's recipe, and over it the flags
    FORCED = 5  # No other value can work.


class Layers:
    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}
        self._levels: dict[str, Level] = {}
        self.settings = Settings.model_construct()

    @classmethod
    def read(
        cls, config_file: str | None, given: Mapping[str, Any], source: str = "command line", data: Any = None
    ) -> "Layers":
        """The recipe and the flags. `source` names the flags in messages, and `data` is `plsc.train`'s."""
        layers = cls()
        flags = {name: Entry(value, source) for name, value in given.items()}
        _refuse_unknown(flags, (*FIELDS, "config_file"))
        path = find_recipe(config_file) if config_file else None
        recipes = read_chain(path) if path else []
        for file, lines in recipes:
            _refuse_unknown(lines, (*FIELDS, "extends"))
            if file != path:  # Another recipe's folder is not this one's.
                lines.pop("output", None)
            layers._override(lines, Level.BUNDLED if file.resolve().parent == BUNDLED else Level.GIVEN)
        layers._override(flags, Level.GIVEN)
        if data is not None:
            layers._take_own_data(data, flags, source)
        elif layers._plans_without_data():
            layers._override({"use_synthetic_dataset": Entry(True, "a plan without data_dir")}, Level.GIVEN)
        # For these two, no value asks for the usual one.
        layers._drop(*(name for name in ("sample_ratio", "output") if getattr(layers.settings, name) is None))
        if path:
            layers.add(Level.SUGGESTED, "the recipe's name", output=f"output/{path.stem}")
        layers._follow_the_precision()
        layers.settings.check()
        return layers

    def add(self, level: Level, source: str, /, **values: Any) -> None:
        """Within a level, the later value wins."""
        self._put({name: Entry(value, source) for name, value in values.items()}, level)

    def restate(self, **values: Any) -> None:
        """Replace values by equivalent ones. The settings keep their levels and sources."""
        for name in self._entries.keys() & values.keys():
            self._entries[name] = self._entries[name]._replace(value=values[name])
        self._validate()

    def has(self, name: str) -> bool:
        return name in self._levels

    def is_given(self, name: str) -> bool:
        """Whether a recipe or a flag has set it."""
        return self._levels.get(name) in (Level.BUNDLED, Level.GIVEN)

    def is_bundled(self, name: str) -> bool:
        return self._levels.get(name) is Level.BUNDLED

    def sources(self) -> dict[str, str]:
        """Where each setting comes from, except for those that are left to their defaults."""
        return {name: self._entries[name].where for name in FIELDS if name in self._entries}

    def _put(self, entries: Mapping[str, Entry], level: Level) -> None:
        for name, entry in entries.items():
            if level >= self._levels.get(name, level):
                self._entries[name] = entry
                self._levels[name] = level
        self._validate()

    def _drop(self, *names: str) -> None:
        for name in self._entries.keys() & names:
            del self._entries[name]
            del self._levels[name]
        self._validate()

    def _validate(self) -> None:
        values = {name: each.value for name, each in self._entries.items()}
        try:
            self.settings = Settings.model_validate(values)
        except ValidationError as error:
            first = error.errors()[0]
            name = str(first["loc"][0])
            value, where = self._entries[name]
            if value is None:
                raise UserError(f"{where}: {name} needs a value") from None
            problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
            raise UserError(f"{where}: {name} is {value!r}, but {problem.split(', unable to')[0]}") from None

    def _override(self, lines: dict[str, Entry], level: Level) -> None:
        """Put flags over a recipe, or a recipe over the one that it extends, less what they make outdated."""
        if "train_unit" in lines and self.has("train_unit"):
            # A recipe's 25 epochs stay epochs under `--train_unit step`.
            unit = self.settings.train_unit
            self.restate(**{name: with_unit(getattr(self.settings, name), unit) for name in LENGTHS})
        loss = self.settings.loss if self.has("loss") else None
        self._put(lines, level)
        outdated = self._about_replaced_data(lines)
        if loss not in (None, self.settings.loss):
            outdated += _MARGINS
        self._drop(*(name for name in outdated if name not in lines))

    def _about_replaced_data(self, lines: dict[str, Entry]) -> tuple[str, ...]:
        """The settings that describe a recipe's own data, when these lines have chosen other data."""
        settings = self.settings
        if settings.use_synthetic_dataset and "use_synthetic_dataset" in lines:
            # Sets that were to be found beside the real data go with it.
            is_findable = settings.val_dir or "data_dir" in lines or settings.val_targets == ["generated"]
            held_out = ("holdout_share",) if self.is_bundled("holdout_share") else ()
            return held_out if is_findable else (*held_out, "val_targets")
        if not settings.data_dir or "data_dir" not in lines:
            return ()
        if settings.use_synthetic_dataset:
            return ("use_synthetic_dataset", "num_classes", "val_targets")
        return ("num_classes",) if self.is_bundled("num_classes") else ()

    def _plans_without_data(self) -> bool:
        settings = self.settings
        is_plan = settings.dry_run and (settings.ranks or settings.gpu_memory)
        return bool(
            is_plan and settings.num_classes and not settings.data_dir and not settings.use_synthetic_dataset
        )

    def _take_own_data(self, data: Any, flags: dict[str, Entry], source: str) -> None:
        for name in _SOURCES_OF_DATA:
            if name in flags and flags[name].value:
                raise UserError(f"give data or {name}, not both")
        about_data = ("num_classes", "val_targets", "dataset")
        self._drop(*_SOURCES_OF_DATA, *filter(self.is_bundled, about_data))
        self.add(Level.GIVEN, source, data=data)
        if not self.settings.val_dir:
            self.add(Level.SUGGESTED, "the data", val_targets=[])

    def _follow_the_precision(self) -> None:
        settings = self.settings
        if settings.init_loss_scaling > settings.max_loss_scaling:
            self.add(Level.SUGGESTED, "init_loss_scaling", max_loss_scaling=settings.init_loss_scaling)
        # Paddle transposes NHWC around a float32 convolution, and around its own batch norm in bfloat16.
        keeps_nhwc = settings.amp_dtype == "float16" or "batch_norm" in families_in(settings.kernels)
        if not (settings.fp16 and keeps_nhwc):
            self.add(Level.SUGGESTED, "the precision", data_format="NCHW")


def load_settings(config_file: str | None, given: Mapping[str, Any]) -> Settings:
    """A recipe with flags over it, and nothing from data or weights."""
    return Layers.read(config_file, given).settings


def with_unit(length: Span | list[Span], unit: str) -> Any:
    """The value of one of the `LENGTHS`, with this unit where it has none."""
    if isinstance(length, list):
        return [with_unit(each, unit) for each in length]
    return Span(length.count, length.unit or unit)


def _refuse_unknown(entries: dict[str, Entry], known: tuple[str, ...]) -> None:
    for name, entry in entries.items():
        if name not in known:
            raise UserError(f"{entry.where}: there is no setting {name!r}; {hint(name, known)}")
