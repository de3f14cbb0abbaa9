"""A backbone in the current program, with all its tensors."""

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from plsc.backbones.blocks import projection
from plsc.backbones.own_layer import OwnLayer, blaming
from plsc.backbones.registry import Architecture
from plsc.errors import UserError


class Network:
    def __init__(self, architecture: Architecture, dropout: float = 0.0, data_format: str = "NCHW") -> None:
        self.architecture = architecture
        self._start_values: dict[str, np.ndarray] = {}
        self._unlisted: dict[str, Value] = {}
        self.startup_feed: dict[str, np.ndarray] = {}
        if architecture.is_built_in:
            self._layer = architecture.build(dropout, data_format)
            self.layers = self._layer.sublayers(include_self=True)
            return
        with blaming(f"backbone {architecture.backbone}", "as it is constructed"):
            own = OwnLayer(lambda: architecture.build(dropout, data_format))
        self._layer = own.layer
        self.layers = own.layers
        self._start_values = own.start_values
        self._unlisted = own.unlisted
        self.startup_feed = own.startup_feed()

    def tensors(self) -> dict[str, Value]:
        """By their keys in a checkpoint: those of `state_dict`, and then any others."""
        listed = self._layer.state_dict()
        names = {value.name for value in listed.values()}
        return {**listed, **{key: value for key, value in self._unlisted.items() if value.name not in names}}

    def constants(self) -> dict[str, np.ndarray]:
        """The plain tensors that the constructor made. Checkpoints of format 1 do not hold them."""
        plain = {key: value.name for key, value in self._unlisted.items() if value.name.startswith("buffer_")}
        return {key: self._start_values[name] for key, name in plain.items()}

    def eval(self) -> None:
        for layer in reversed(self.layers):
            layer.eval()

    def forward(self, images: Value) -> Value:
        """Whatever the Layer returns, with a pooled feature map made flat."""
        mode = "training" if self._layer.training else "evaluation"
        with blaming(f"backbone {self.architecture.backbone}", f"in {mode} mode"):
            result = self._layer(images)
        return result.flatten(1) if list(getattr(result, "shape", ()))[2:] == [1, 1] else result

    def __call__(self, images: Value) -> Value:
        program = paddle.static.default_main_program()
        name = self.architecture.backbone
        before = set(ir.variables(program))
        embeddings = self.forward(images)
        shape = list(getattr(embeddings, "shape", ()))
        size = self.architecture.embedding_size
        if len(shape) == 2 and shape[1] > 0 and not self.architecture.is_told_its_size:
            embeddings = projection(shape[1], size)(embeddings)
        elif shape[1:] != [size]:
            raise UserError(
                f"backbone {name} must return one tensor [batch, {size}] (embedding_size), "
                f"not {shape or type(embeddings).__name__}"
            )
        made = [value for key, value in ir.variables(program).items() if key not in before]
        self._unlisted |= {f"forward.{number}": value for number, value in enumerate(reversed(made))}
        return embeddings
