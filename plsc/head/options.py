"""The head's settings, checked."""

import inspect
import math
from fractions import Fraction
from typing import Any

from pydantic import Field

from plsc.errors import UserError
from plsc.importing import import_own
from plsc.settings import checked, default
from plsc.settings.groups import MARGINS, HeadSettings, usual_sample_ratio
from plsc.settings.values import families_in

_MARGIN_NAMES = ("margin1", "margin2", "margin3", "scale")
_FUNCTIONS = {"loss": ("cosine", "norm"), "sampler": ("labels", "classes", "quota", "key")}
_NO_MARGIN = (1.0, 0.0, 0.0)


class HeadOptions(HeadSettings):
    """`loss` is a preset's name or a function, `sampler` None or a function, and no margin is left unset."""

    # A program of one's own has none of the limits that the trainer's data and files set for these.
    num_classes: int = Field(ge=1)
    embedding_size: int = Field(default("embedding_size"), ge=1)
    seed: int = default("seed")
    # The trainer has neither: it keeps the embedding alone, and all its images have a class.
    bias: bool = False
    ignore_index: int | None = None
    # If not set, it is on where the logits are meant as probabilities: under loss: Softmax.
    sampling_correction: bool | None = None  # type: ignore[assignment]

    @classmethod
    def of(cls, **given: Any) -> "HeadOptions":
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            raise TypeError(f"LargeScaleClassifier got an unexpected keyword argument {unknown[0]!r}")
        values = {name: checked(name, value, cls.model_fields[name]) for name, value in given.items()}
        for name, takes in _FUNCTIONS.items():
            own = values.get(name)
            if callable(own) or ":" in str(own):
                values[name] = _function(name, own, takes)
        if values.get("sample_ratio") is None:
            values["sample_ratio"] = usual_sample_ratio(values["num_classes"], bool(values.get("sampler")))
        loss = values.get("loss", default("loss"))
        usual = MARGINS[loss] if isinstance(loss, str) else (*_NO_MARGIN, MARGINS["ArcFace"][3])
        for name, value in zip(_MARGIN_NAMES, usual, strict=True):
            if values.get(name) is None:
                values[name] = value
        options = cls.model_construct(**values)
        options._refuse_what_cannot_act()
        return options

    def _refuse_what_cannot_act(self) -> None:
        has_margin = (self.margin1, self.margin2, self.margin3) != _NO_MARGIN
        if not isinstance(self.loss, str) and has_margin:
            raise UserError("margin1, margin2 and margin3 belong to the presets: write them in your own loss")
        if not self.normalize and (has_margin or self.interclass_filtering_threshold):
            raise UserError("loss: Softmax has no cosines, so it takes no margin or interclass filtering")
        if self.bias and self.normalize:
            raise UserError("a bias needs loss: Softmax; the other losses compare directions alone")
        if self.sampler and self.sampling_correction:
            raise UserError(
                "sampling_correction is for uniform negatives, and would be wrong for your sampler's"
            )
        if self.sampler and self.sample_ratio == 1:
            raise UserError("sample_ratio 1 takes every class, which leaves your sampler nothing to choose")
        if self.center_dtype != "float32" and self.center_update not in ("lazy", "sampled"):
            raise UserError(f"center_dtype: {self.center_dtype} needs center_update: lazy or sampled")

    @property
    def normalize(self) -> bool:
        return self.loss != "Softmax"

    @property
    def families(self) -> frozenset[str]:
        return families_in(self.kernels)

    @property
    def insists_on_kernels(self) -> bool:
        return self.kernels != "auto"

    @property
    def is_corrected(self) -> bool:
        asked = self.sampling_correction
        usual = not self.normalize and not self.sampler
        return self.sample_ratio != 1 and (usual if asked is None else asked)

    @property
    def columns(self) -> int:
        """A centre's length. A bias is the first of 8 more columns, which keep the rows aligned."""
        return self.embedding_size + 8 if self.bias else self.embedding_size

    @property
    def width(self) -> int:
        """The length of a class's row: its sub-centres side by side."""
        return self.sub_centers * self.columns

    def quota(self, local_classes: int) -> int:
        # By the decimal that the user wrote: 0.29 * 100 is 28.999... in binary.
        return math.floor(Fraction(str(self.sample_ratio)) * local_classes)

    def check_shards(self, shards: int) -> None:
        smallest = self.num_classes // shards
        if smallest == 0:
            raise UserError(
                f"{self.num_classes} classes cannot be shared by {shards} ranks: "
                "use fewer ranks or model_parallel: False"
            )
        if self.quota(smallest) == 0:
            raise UserError(
                f"sample_ratio {self.sample_ratio} samples none of a rank's {smallest} classes: "
                f"raise it to {math.ceil(1000 / smallest) / 1000} or more"
            )


def _function(setting: str, given: Any, takes: tuple[str, ...]) -> Any:
    function = given if callable(given) else import_own(setting, given, "function")
    if not callable(function):
        raise UserError(f"{setting} {given} is not a function")
    try:
        inspect.signature(function).bind(*takes)
    except TypeError as error:
        raise UserError(f"the function given as {setting} must take ({', '.join(takes)}): {error}") from error
    return function
