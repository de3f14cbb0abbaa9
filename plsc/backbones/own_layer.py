"""A user's Layer, constructed as in a dynamic graph and then moved into the static program.

In a static graph, most of what a constructor does to its weights is lost without a word: `set_state_dict`, or
calling an initializer on a parameter. So it runs eagerly, and training starts from the values it leaves.
"""

import copy
import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import paddle
import psutil

from passes import ir
from passes.ir import Value
from plsc.errors import UserError

_NOT_THE_USERS = tuple(
    f"{Path(path).parent}/" for path in (paddle.__file__, Path(__file__).parent, np.__file__, ir.__file__)
)
_PARAMETER_SETTINGS = ("trainable", "optimize_attr", "regularizer", "need_clip")


def private_copy(thing: Any) -> Any:
    """A deep copy of something with Layers in it, whose parameters get the same names in every process."""
    parts = thing.values() if isinstance(thing, dict) else [thing]
    layers = [each for each in parts if isinstance(each, paddle.nn.Layer)]
    if not all(ir.is_eager(each) for layer in layers for each in layer.parameters()):
        raise UserError("the Layer was built in static mode: build it before plsc.init(), or give its class")
    copies: dict[int, Any] = {}
    twin = copy.deepcopy(thing, copies)
    for original in copies.get(id(copies), ()):
        if ir.is_eager(original) and hasattr(original, "optimize_attr"):
            copies[id(original)].name = paddle.utils.unique_name.generate("given")
            copies[id(original)].trainable = original.trainable
    return twin


class OwnLayer:
    """Finds every tensor and inner Layer, also those in plain lists and dicts, which Paddle overlooks."""

    def __init__(self, construct: Callable[[], paddle.nn.Layer]) -> None:
        with ir.dynamic_mode(), _refusing_what_cannot_fit():
            self.layer = construct()
            self._listed = {id(tensor): key for key, tensor in self.layer.state_dict().items()}
        self.layers: list[paddle.nn.Layer] = []
        self.unlisted: dict[str, Value] = {}  # what `state_dict` leaves out, by its path from the Layer
        self.start_values: dict[str, np.ndarray] = {}  # by the variable's name; the startup program's feed
        self._moved: dict[int, tuple[Any, Any]] = {}
        self._move(self.layer, "")

    def startup_feed(self) -> dict[str, np.ndarray]:
        return {f"start@{name}": values for name, values in self.start_values.items()}

    def _move(self, thing: Any, path: str) -> Any:
        if id(thing) in self._moved:
            return self._moved[id(thing)][1]
        self._moved[id(thing)] = thing, thing
        if ir.is_eager(thing):
            self._moved[id(thing)] = thing, self._variable(thing, path)
        elif isinstance(thing, paddle.nn.Layer):
            self.layers.append(thing)
            # Plain tensors count as buffers. Left so, assigning one anew would cut its gradient.
            for name in ir.plain_buffers(thing):
                vars(thing)[name] = vars(thing)["_buffers"].pop(name)
            self._move(vars(thing), path)
        elif isinstance(thing, dict | list):
            for key, item in list(thing.items() if isinstance(thing, dict) else enumerate(thing)):
                inner = path if key in ("_parameters", "_buffers", "_sub_layers") else f"{path}.{key}"
                moved = self._move(item, inner)
                if moved is not item:
                    thing[key] = moved
        elif type(thing) is tuple:
            self._moved[id(thing)] = thing, tuple(self._move(list(thing), path))
        elif hasattr(thing, "__dict__") and not isinstance(thing, type | ModuleType):
            self._move(vars(thing), path)
        return self._moved[id(thing)][1]

    def _variable(self, tensor: Any, path: str) -> Value:
        with ir.dynamic_mode():
            values = np.array(tensor.numpy())
        is_parameter = hasattr(tensor, "optimize_attr")
        name = tensor.name if is_parameter else paddle.utils.unique_name.generate("buffer")
        settings = {"trainable": False}
        if is_parameter:
            settings = {key: getattr(tensor, key) for key in _PARAMETER_SETTINGS}

        def start(*_: Any) -> Value:
            return paddle.assign(paddle.static.data(f"start@{name}", tensor.shape, tensor.dtype))

        variable = ir.create_parameter(name, tensor.shape, start, tensor.dtype, **settings)
        self.start_values[name] = values
        if id(tensor) not in self._listed:
            self.unlisted[path.lstrip(".")] = variable
        return variable


@contextmanager
def blaming(what: str, doing: str) -> Iterator[None]:
    """What the Layer raises becomes one line, with the place in the user's own code."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__, limit=1000)
        own = [
            each
            for each in frames
            if not each.filename.startswith(_NOT_THE_USERS) and "contextlib" not in each.filename
        ]
        place = f" at {own[-1].filename} line {own[-1].lineno}" if own else ""
        words = " ".join(str(error).split("Error Message Summary:")[-1].split()).strip("- ")[:400]
        raise UserError(f"{what} fails {doing}{place}: {type(error).__name__}: {words}") from error


@contextmanager
def _refusing_what_cannot_fit() -> Iterator[None]:
    """The system may grant memory that it does not have, and then kill the process that fills it."""
    plain = paddle.nn.Layer.create_parameter

    def checked(layer: paddle.nn.Layer, shape: Any, *arguments: Any, **keywords: Any) -> Any:
        size = 4 * math.prod(shape)
        free = psutil.virtual_memory().available
        if size > free:
            raise UserError(
                f"the backbone does not fit in memory: its parameter of shape {list(shape)} takes "
                f"{size / 2**30:,.1f} GiB, and {free / 2**30:,.1f} GiB are left"
            )
        return plain(layer, shape, *arguments, **keywords)

    with ir.replaced(paddle.nn.Layer, "create_parameter", checked):
        yield
