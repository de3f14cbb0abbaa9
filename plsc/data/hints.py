"""What a dataset is opened for, and what the user declares about its files."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from plsc.errors import UserError

SETTINGS = (
    "layout",
    "label_column",
    "class_depth",
    "split",
    "split_column",
    "camera_column",
    "literal_labels",
)
NO_COLUMN = "none"
PATH_COLUMN = "path"  # As a column's name, it stands for what the folders or the file names say.


class Use(Enum):
    """What a dataset is opened for, which decides the split that is read."""

    TRAINING = auto()
    VALIDATION = auto()
    GALLERY = auto()
    OTHER = auto()  # The training split, or the only one.


class Ambiguous(UserError):
    """The files hold evidence that the reading does not account for. The message says how to decide."""


@dataclass(frozen=True)
class Hints:
    label_column: str | None = None
    class_depth: int | None = None
    layout: str | None = None
    split: tuple[str, ...] = ()
    split_column: str | None = None
    camera_column: str | None = None
    literal_labels: bool = False
    use: Use = Use.OTHER
    has_landmarks: bool = False
    # A validation set that shares a run's flags with its training data. It ignores those that do not fit it.
    is_in_training: bool = False
    is_beside_training_data: bool = False  # It is looked up in the training data, for want of a val_dir.
    # False for a resumed run of an earlier release, which asked nothing and knew no public set.
    asks: bool = True

    @classmethod
    def of(cls, given: Any, **more: Any) -> "Hints":
        """Read the hints from the settings or from a command's flags."""
        values = {name: getattr(given, name) for name in SETTINGS}
        values["split"] = tuple(given.split)
        values.update(more)
        return cls(**values)

    @property
    def split_flag(self) -> str:
        return "--val_split" if self.is_in_training else "--split"

    @property
    def list_flag(self) -> str:
        return "--val_targets" if self.use is Use.VALIDATION else "--label_file"

    def ask(self, question: str) -> None:
        if self.asks:
            raise Ambiguous(question)
