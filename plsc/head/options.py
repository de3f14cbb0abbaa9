"""The head's settings, checked."""

import math
from dataclasses import dataclass
from fractions import Fraction
from numbers import Integral, Real

from plsc.errors import UserError

# m1, m2, m3 and s of the target logit s * (cos(m1 * angle + m2) - m3). AdaFace's m2 is its m.
MARGINS = {
    "ArcFace": (1.0, 0.5, 0.0, 64.0),
    "CosFace": (1.0, 0.0, 0.35, 64.0),
    "SphereFace": (1.35, 0.0, 0.0, 64.0),
    "AdaFace": (1.0, 0.4, 0.0, 64.0),
    "Softmax": (1.0, 0.0, 0.0, 1.0),
}
CHOICES = {
    "loss": tuple(MARGINS),
    "center_update": ("lazy", "sparse_momentum", "dense", "sampled"),
    "kernels": ("auto", "native", "graph"),
    "center_dtype": ("float32", "bfloat16"),
}


@dataclass(frozen=True)
class HeadOptions:
    num_classes: int
    embedding_size: int
    sample_ratio: float
    loss: str
    margin1: float
    margin2: float
    margin3: float
    scale: float
    sub_centers: int
    interclass_filtering_threshold: float
    model_parallel: bool
    center_update: str
    kernels: str
    center_dtype: str
    center_momentum: float | None
    center_lr_scale: float
    seed: int

    def __post_init__(self) -> None:
        for name in CHOICES:
            check_choice(name, getattr(self, name))
        for name in ("num_classes", "embedding_size", "sub_centers"):
            value = getattr(self, name)
            if not isinstance(value, Integral) or value < 1:
                raise UserError(f"{name} must be a whole number above 0, not {value!r}")
        for name, allowed, accepts in _RANGES:
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, Real) and math.isfinite(value) and accepts(value)
            ):
                raise UserError(f"{name} must be {allowed}, not {value!r}")
        has_margin = (self.margin1, self.margin2, self.margin3) != (1, 0, 0)
        if not self.normalize and (has_margin or self.interclass_filtering_threshold):
            raise UserError("loss: Softmax has no cosines, so it takes no margin or interclass filtering")
        if self.center_dtype != "float32" and self.center_update not in ("lazy", "sampled"):
            raise UserError(f"center_dtype: {self.center_dtype} needs center_update: lazy or sampled")

    @property
    def normalize(self) -> bool:
        return self.loss != "Softmax"

    @property
    def width(self) -> int:
        """The length of a class's row: its sub-centres side by side."""
        return self.sub_centers * self.embedding_size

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


_RANGES = [
    ("sample_ratio", "above 0 and at most 1", lambda value: 0 < value <= 1),
    ("margin1", "above 0", lambda value: value > 0),
    ("margin2", "0 or more", lambda value: value >= 0),
    ("margin3", "0 or more", lambda value: value >= 0),
    ("scale", "above 0", lambda value: value > 0),
    ("interclass_filtering_threshold", "from 0 (off) to 1", lambda value: 0 <= value <= 1),
    ("center_momentum", "from 0 to below 1", lambda value: 0 <= value < 1),
    ("center_lr_scale", "0 or more", lambda value: value >= 0),
]


def check_choice(name: str, value: str) -> None:
    if value not in CHOICES[name]:
        raise UserError(f"{name} must be one of {', '.join(CHOICES[name])}, not {value!r}")
