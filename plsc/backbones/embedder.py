"""A backbone as a function from preprocessed images to embeddings, outside the training program."""

from collections.abc import Mapping

import numpy as np
import paddle

from plsc import scope
from plsc.backbones.registry import Architecture
from plsc.distributed import job
from plsc.errors import UserError

INPUT_NAME = "image"


class _BackboneEmbedder:
    """The backbone in evaluation mode, with a program and a scope of its own."""

    def __init__(self, architecture: Architecture) -> None:
        self.image_size = architecture.image_size
        self.embedding_size = architecture.embedding_size
        self._program = paddle.static.Program()
        with (
            paddle.static.program_guard(self._program, paddle.static.Program()),
            paddle.utils.unique_name.guard(),
        ):
            layer = architecture.build()
            layer.eval()
            self._image = paddle.static.data(INPUT_NAME, [-1, 3, self.image_size, self.image_size], "float32")
            self._embedding = layer(self._image)
        shape = list(getattr(self._embedding, "shape", ()))
        if shape[1:] != [self.embedding_size]:
            raise UserError(
                f"backbone {architecture.backbone} must return one tensor [batch, {self.embedding_size}], "
                f"not {shape or type(self._embedding).__name__}"
            )
        self._tensors = layer.state_dict()
        self._scope = paddle.static.Scope()
        self._executor = paddle.static.Executor(job.place())

    def __call__(self, images: np.ndarray) -> np.ndarray:
        with paddle.static.scope_guard(self._scope):
            return self._executor.run(self._program, {INPUT_NAME: images}, [self._embedding])[0]


class WeightsEmbedder(_BackboneEmbedder):
    """Embeds with saved weights, given by their `state_dict` keys."""

    def __init__(self, architecture: Architecture, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(architecture)
        for key in sorted(self._tensors.keys() | weights.keys()):
            wanted = list(self._tensors[key].shape) if key in self._tensors else "absent"
            saved = list(weights[key].shape) if key in weights else "absent"
            if wanted != saved:
                raise UserError(
                    f"tensor {key} is {saved} in the checkpoint "
                    f"but {wanted} in backbone {architecture.backbone}"
                )
        with paddle.static.scope_guard(self._scope):
            for key, tensor in self._tensors.items():
                scope.write(tensor.name, weights[key])

    def save_inference_model(self, prefix: str) -> None:
        """Write PREFIX.json and PREFIX.pdiparams."""
        with paddle.static.scope_guard(self._scope):
            paddle.static.save_inference_model(
                prefix, [self._image], [self._embedding], self._executor, program=self._program
            )


class ScopeEmbedder(_BackboneEmbedder):
    """Embeds with the weights that the current scope holds at the time of each call; nothing is copied.

    `names` gives the scope variable for each `state_dict` key.
    """

    def __init__(self, architecture: Architecture, names: Mapping[str, str]) -> None:
        super().__init__(architecture)
        self._sources = {tensor.name: names[key] for key, tensor in self._tensors.items()}

    def __call__(self, images: np.ndarray) -> np.ndarray:
        training = paddle.static.global_scope()
        for name, source in self._sources.items():
            self._scope.var(name).get_tensor()._share_data_with(training.find_var(source).get_tensor())
        return super().__call__(images)
