"""From a backbone's name, or the import path of a user's Layer, to the Layer."""

import difflib
import inspect
import pkgutil
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from plsc.errors import UserError
from plsc.importing import import_own

if TYPE_CHECKING:
    import paddle

_IRESNET_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}

# name -> the class, below this package, and the arguments that the name stands for
_BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "SmallNet": ("small:SmallNet", {}),
    "SmallResNet": ("small:SmallResNet", {}),
    **{f"FresResNet{depth}": ("iresnet:IResNet", {"units": n}) for depth, n in _IRESNET_UNITS.items()},
    "MobileFaceNet": ("mobilefacenet:MobileFaceNet", {}),
    "MobileFaceNet_128": ("mobilefacenet:MobileFaceNet", {}),
    "ViT_tiny": ("vit:VisionTransformer", {"width": 256, "depth": 12}),
    "ViT_small": ("vit:VisionTransformer", {"width": 512, "depth": 12}),
    "ViT_base": ("vit:VisionTransformer", {"width": 512, "depth": 24}),
}
BACKBONES = tuple(_BUILT_IN)

# What arcface_torch and AdaFace call them. AdaFace's ir_101 has the units of r100.
_OTHER_NAMES = {
    **{f"{stem}{depth}": f"FresResNet{depth}" for stem in ("r", "iresnet") for depth in _IRESNET_UNITS},
    **{f"ir_{depth}": f"FresResNet{depth}" for depth in (18, 34, 50)},
    "ir_101": "FresResNet100",
    "mbf": "MobileFaceNet",
    **{f"vit_{size[0]}": f"ViT_{size}" for size in ("tiny", "small", "base")},
}


@dataclass(frozen=True)
class Architecture:
    """All that fixes the names and shapes of a backbone's tensors."""

    backbone: str
    embedding_size: int
    image_size: int

    @property
    def is_built_in(self) -> bool:
        return self.backbone in _BUILT_IN

    def build(self, dropout: float = 0.0, data_format: str = "NCHW") -> "paddle.nn.Layer":
        return build_backbone(self.backbone, self.embedding_size, self.image_size, dropout, data_format)


def check_backbone_name(name: str) -> None:
    """Refuse a name that is neither built in nor shaped like an import path. Imports nothing."""
    if name in _BUILT_IN or ":" in name or "." in name:
        return
    by_lower_case = {known.lower(): known for known in _BUILT_IN} | _OTHER_NAMES
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    hint = f"did you mean {by_lower_case[nearest[0]]}? " if nearest else ""
    raise UserError(
        f"backbone {name!r} is not known; {hint}Choose from {', '.join(BACKBONES)}, "
        "or give your own Layer as package.module:Class"
    )


def build_backbone(
    name: str, embedding_size: int, image_size: int, dropout: float = 0.0, data_format: str = "NCHW"
) -> "paddle.nn.Layer":
    """A Layer from [N, 3, image_size, image_size] to [N, embedding_size].

    `data_format` is the layout inside the network. It changes neither the input nor the weights.
    """
    check_backbone_name(name)
    if data_format not in ("NCHW", "NHWC"):
        raise UserError(f"data_format must be NCHW or NHWC, not {data_format!r}")
    if name in _BUILT_IN:
        path, arguments = _BUILT_IN[name]
        layer_class = pkgutil.resolve_name(f"plsc.backbones.{path}")
    else:
        layer_class, arguments = _import_layer_class(name), {}

    signature = inspect.signature(layer_class)
    if dropout and "dropout" not in signature.parameters:
        raise UserError(f"dropout is {dropout}, but backbone {name} takes no `dropout` argument")
    offered = {"image_size": image_size, "dropout": dropout, "data_format": data_format}
    accepted = {key: value for key, value in offered.items() if key in signature.parameters}
    arguments = {"embedding_size": embedding_size, **accepted, **arguments}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(f"backbone {name} cannot be built from {', '.join(arguments)}: {error}") from error

    # Paddle's own batch norm and `ones_like` say these, and nothing can be done about either.
    warnings.filterwarnings("ignore", "When training, we now always track|Tensor do not have 'place'")
    return layer_class(**arguments)


def _import_layer_class(path: str) -> Any:
    import paddle

    found = import_own("backbone", path, "Class")
    if not (isinstance(found, type) and issubclass(found, paddle.nn.Layer)):
        raise UserError(f"backbone {path} is not a subclass of paddle.nn.Layer")
    return found
