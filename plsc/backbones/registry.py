"""From a backbone's name, or the import path of a user's Layer, to the Layer."""

import difflib
import inspect
import pkgutil
import warnings
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from plsc.declarations import default
from plsc.declarations.values import Size
from plsc.errors import UserError
from plsc.importing import import_own
from plsc.preprocessing import Preprocessing

if TYPE_CHECKING:
    import paddle

IRESNET_UNITS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 14, 3),
    100: (3, 13, 30, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (6, 26, 60, 6),
    2060: (3, 128, 896, 3),
}
# width and depth
VIT_SIZES = {"tiny": (256, 12), "small": (512, 12), "base": (512, 24), "large": (768, 24), "huge": (1024, 48)}

# name -> the class, below this package, and the arguments that the name stands for
_BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "SmallNet": ("small:SmallNet", {}),
    "SmallResNet": ("small:SmallResNet", {}),
    "GlyphNet": ("small:GlyphNet", {}),
    **{f"FresResNet{depth}": ("iresnet:IResNet", {"units": n}) for depth, n in IRESNET_UNITS.items()},
    **{
        f"FresResNet{n}_SE": ("iresnet:IResNet", {"units": IRESNET_UNITS[n], "squeezes": True})
        for n in (50, 100)
    },
    "MobileFaceNet": ("mobilefacenet:MobileFaceNet", {}),
    "MobileFaceNet_128": ("mobilefacenet:MobileFaceNet", {}),
    "mbf": ("mobilefacenet:MobileFaceNet", {"scale": 2}),
    "mbf_large": ("mobilefacenet:MobileFaceNet", {"scale": 4, "residuals": (2, 8, 12, 4)}),
    **{
        f"ViT_{size}": ("vit:VisionTransformer", {"width": w, "depth": d})
        for size, (w, d) in VIT_SIZES.items()
    },
}
BACKBONES = tuple(_BUILT_IN)

# What arcface_torch and AdaFace call them. AdaFace's ir_101 has the units of r100.
_OTHER_NAMES = {
    **{f"{stem}{depth}": f"FresResNet{depth}" for stem in ("r", "iresnet") for depth in IRESNET_UNITS},
    **{f"ir_{depth}": f"FresResNet{depth}" for depth in (18, 34, 50)},
    "ir_101": "FresResNet100",
    "ir_se_50": "FresResNet50_SE",
    **{f"vit_{size[0]}": f"ViT_{size}" for size in VIT_SIZES},
}


@dataclass(frozen=True)
class Architecture:
    """All that fixes the names, the shapes and the meaning of a backbone's tensors."""

    backbone: str
    embedding_size: int
    image_size: Size
    # The network proper gets (pixel - input_mean) / input_std, with its channels in this order.
    input_mean: tuple[float, ...] = tuple(default("input_mean"))
    input_std: tuple[float, ...] = tuple(default("input_std"))
    channel_order: str = default("channel_order")

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def is_built_in(self) -> bool:
        return self.backbone in _BUILT_IN

    @property
    def preprocessing(self) -> Preprocessing:
        """As far as the network fixes it."""
        levels = {name: getattr(self, name) for name in ("channel_order", "input_mean", "input_std")}
        return Preprocessing(self.image_size, **levels)

    def taking(self, preprocessing: Preprocessing) -> "Architecture":
        names = ("image_size", "channel_order", "input_mean", "input_std")
        return replace(self, **{name: getattr(preprocessing, name) for name in names})

    def build(self, dropout: float = 0.0, data_format: str = "NCHW") -> "paddle.nn.Layer":
        """Whatever the network's own input is, the Layer takes RGB from -1 to 1, as the loader gives it."""
        layer = build_backbone(self.backbone, self.embedding_size, self.image_size, dropout, data_format)
        if not self.preprocessing.is_standard:
            layer.register_forward_pre_hook(lambda _, inputs: self._own_input(*inputs))
        return layer

    def _own_input(self, images: Any) -> Any:
        import paddle

        if self.channel_order == "BGR":
            images = paddle.concat(paddle.split(images, 3, axis=1)[::-1], axis=1)
        factor, shift = map(paddle.assign, self.preprocessing.factor_and_shift())
        return images * factor + shift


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
    name: str, embedding_size: int, image_size: Size, dropout: float = 0.0, data_format: str = "NCHW"
) -> "paddle.nn.Layer":
    """A Layer from [N, 3, height, width] to [N, embedding_size].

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
