"""From a backbone's name, or the import path of a user's Layer, to the Layer."""

import difflib
import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any

from plsc.errors import UserError
from plsc.importing import import_own
from plsc.own_code import name_of
from plsc.preprocessing import ArrayKind, Preprocessing
from plsc.settings import Settings, default
from plsc.settings.values import Size, plain_keywords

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

TRANSLATED = "OnnxNet"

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
    "ResNet": ("resnet:ResNet", {}),
    "ViT": ("general_vit:ViT", {}),
    TRANSLATED: ("onnx_net:OnnxNet", {}),
}
BACKBONES = tuple(name for name in _BUILT_IN if name != TRANSLATED)

# In what a run may differ from the weights that it starts from.
_ADAPTABLE = {
    "ResNet": ("embedding_size", "image_size"),
    "ViT": ("embedding_size", "image_size"),
    TRANSLATED: ("embedding_size",),
}
# The key of the weights that take these networks' features to another `embedding_size`.
PROJECTION = "projection.weight"

EPSILON = 1e-5  # of a batch norm
# A batch norm that changes nothing stands where the original has none. Training knows it by this variance.
PLACEHOLDER = {"weight": 1.0, "bias": 0.0, "_mean": 0.0, "_variance": 1 - EPSILON}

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
    backbone_args: dict[str, Any] = field(default_factory=dict)
    input_array: ArrayKind | None = None  # if it takes no images
    translation: str | None = field(default=None, repr=False)  # of an ONNX file, for `TRANSLATED`

    def __post_init__(self) -> None:
        for name in ("input_mean", "input_std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @staticmethod
    def of(settings: Settings) -> "Architecture":
        values = {each.name: getattr(settings, each.name) for each in fields(Architecture)}
        values["backbone"] = name_of(settings.backbone)
        values["backbone_args"] = plain_keywords(settings.backbone_args)
        if isinstance(settings.backbone, str) and not settings.backbone_args:
            return Architecture(**values)
        return GivenArchitecture(**values, given=(settings.backbone, settings.backbone_args))

    @property
    def is_built_in(self) -> bool:
        return self.backbone in _BUILT_IN

    @property
    def preprocessing(self) -> Preprocessing:
        """As far as the network fixes it."""
        return Preprocessing(
            self.image_size,
            channel_order=self.channel_order,
            input_mean=self.input_mean,
            input_std=self.input_std,
            array=self.input_array,
        )

    @property
    def adaptable(self) -> tuple[str, ...]:
        """The fields that a run which starts from these weights may set otherwise."""
        return _ADAPTABLE.get(self.backbone, ())

    @property
    def can_be_whitened(self) -> bool:
        """Whether it is a `ConvBackbone`, which ends in a linear layer and a batch norm."""
        if not self.is_built_in:
            return False
        path, _ = _BUILT_IN[self.backbone]
        return path.startswith(("small:", "iresnet:", "mobilefacenet:"))

    @property
    def is_told_its_size(self) -> bool:
        """Whether the constructor gets `embedding_size`."""
        source, _ = self._source()
        make, _ = _maker(source)
        return _takes_embedding_size(make)

    def settings(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(Architecture)}

    def taking(self, preprocessing: Preprocessing) -> "Architecture":
        return replace(
            self,
            image_size=preprocessing.image_size,
            channel_order=preprocessing.channel_order,
            input_mean=preprocessing.input_mean,
            input_std=preprocessing.input_std,
        )

    def build(self, dropout: float = 0.0, data_format: str = "NCHW") -> "paddle.nn.Layer":
        """Whatever the network's own input is, the Layer takes RGB from -1 to 1, as the loader gives it."""
        source, keywords = self._source()
        if self.backbone == TRANSLATED:
            if not self.translation:
                raise UserError(
                    f"backbone {TRANSLATED} comes from a file: give it as --pretrained MODEL.onnx"
                )
            keywords = {**keywords, "translation": self.translation}
        layer = build_backbone(source, self.embedding_size, self.image_size, dropout, data_format, keywords)
        if not self.preprocessing.is_standard:
            layer.register_forward_pre_hook(lambda _, inputs: self._own_input(*inputs))
        return layer

    def _source(self) -> tuple[Any, dict[str, Any]]:
        return self.backbone, self.backbone_args

    def _own_input(self, images: Any) -> Any:
        import paddle

        if self.channel_order == "BGR":
            images = paddle.concat(paddle.split(images, 3, axis=1)[::-1], axis=1)
        factor, shift = map(paddle.assign, self.preprocessing.factor_and_shift())
        return images * factor + shift


@dataclass(frozen=True)
class GivenArchitecture(Architecture):
    """With the backbone and its keywords as Python gave them. A record holds only their names."""

    given: Any = field(default=None, compare=False, repr=False)

    def _source(self) -> tuple[Any, dict[str, Any]]:
        return self.given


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
    name: Any,
    embedding_size: int,
    image_size: Size,
    dropout: float = 0.0,
    data_format: str = "NCHW",
    keywords: Mapping[str, Any] | None = None,
) -> "paddle.nn.Layer":
    """Build a Layer that maps `[N, 3, height, width]` to `[N, embedding_size]`.

    - `name` is a built-in backbone's name, a Layer, its class, or a function that returns a Layer.
    - `keywords` are passed to such a class or function.
    - `data_format` is the layout inside the network. It changes neither the input nor the weights.
    """
    import paddle

    from plsc.backbones.own_layer import private_copy

    if data_format not in ("NCHW", "NHWC"):
        raise UserError(f"data_format must be NCHW or NHWC, not {data_format!r}")
    make, preset = _maker(name)
    name = name_of(name)
    signature = inspect.signature(make)
    if dropout and "dropout" not in signature.parameters:
        raise UserError(f"dropout is {dropout}, but backbone {name} takes no `dropout` argument")
    offered = {"image_size": image_size, "dropout": dropout, "data_format": data_format}
    arguments: dict[str, Any] = {"embedding_size": embedding_size} if _takes_embedding_size(make) else {}
    arguments |= {key: value for key, value in offered.items() if key in signature.parameters}
    arguments |= preset | private_copy(dict(keywords or {}))
    try:
        signature.bind(**arguments)
    except TypeError as error:
        given = ", ".join(arguments) or "no arguments"
        raise UserError(
            f"backbone {name} cannot be built from {given}: {error}; see backbone_args"
        ) from error

    layer = make(**arguments)
    if not isinstance(layer, paddle.nn.Layer):
        raise UserError(f"backbone {name} must give a paddle.nn.Layer, not {type(layer).__name__}")
    if isinstance(make, type):
        return layer
    layer = private_copy(layer)  # The user may still hold it.
    if not layer.training:
        layer.train()
    return layer


def _maker(backbone: Any) -> tuple[Any, dict[str, Any]]:
    """What to call for the Layer, and the arguments that a built-in name stands for."""
    import paddle

    name = name_of(backbone)
    check_backbone_name(name)
    if name in _BUILT_IN:
        path, arguments = _BUILT_IN[name]
        return pkgutil.resolve_name(f"plsc.backbones.{path}"), arguments
    found = import_own("backbone", name, "Class") if isinstance(backbone, str) else backbone
    if isinstance(found, paddle.nn.Layer):
        return lambda: found, {}
    if not callable(found) or (isinstance(found, type) and not issubclass(found, paddle.nn.Layer)):
        raise UserError(f"backbone {name} is not a subclass of paddle.nn.Layer, or a function that gives one")
    return found, {}


def _takes_embedding_size(make: Any) -> bool:
    """A function's **kwargs usually go on to a class that knows no such thing."""
    parameters = inspect.signature(make).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    return "embedding_size" in parameters or (takes_any and isinstance(make, type))
