"""A backbone as a function from preprocessed images to embeddings, outside the training program."""

from collections.abc import Mapping

import numpy as np
import paddle

from passes import ir
from plsc import scope
from plsc.backbones.graph import INPUT_NAME, Graph
from plsc.backbones.registry import Architecture
from plsc.distributed import job
from plsc.errors import UserError


class _BackboneEmbedder:
    """The backbone in evaluation mode, with a program and a scope of its own."""

    def __init__(self, architecture: Architecture, graph: Graph) -> None:
        self.image_size = architecture.image_size
        self.embedding_size = architecture.embedding_size
        self.graph = graph
        self._scope = paddle.static.Scope()
        self._executor = paddle.static.Executor(job.place())

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self.fetch(images, self.graph.embedding)

    def fetch(self, images: np.ndarray, value: ir.Value) -> np.ndarray:
        with paddle.static.scope_guard(self._scope):
            return self._executor.run(self.graph.program, {INPUT_NAME: images}, [value])[0]


class WeightsEmbedder(_BackboneEmbedder):
    """Embeds with saved weights, given by their `state_dict` keys. `network` spares an import."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, np.ndarray], network: bytes | None = None
    ) -> None:
        super().__init__(architecture, Graph.load(network) if network else Graph.build(architecture))
        tensors, weights = self.graph.tensors, {**self.graph.constants, **weights}
        for key in sorted(tensors.keys() | weights.keys()):
            wanted = list(tensors[key].shape) if key in tensors else "absent"
            saved = list(weights[key].shape) if key in weights else "absent"
            if wanted != saved:
                raise UserError(
                    f"tensor {key} is {saved} in the checkpoint "
                    f"but {wanted} in backbone {architecture.backbone}"
                )
        with paddle.static.scope_guard(self._scope):
            for key, tensor in tensors.items():
                scope.write(tensor.name, weights[key])

    def save_inference_model(self, prefix: str) -> None:
        """Write PREFIX.json and PREFIX.pdiparams."""
        graph = self.graph
        with paddle.static.scope_guard(self._scope):
            paddle.static.save_inference_model(
                prefix, [graph.image], [graph.embedding], self._executor, program=graph.program
            )


class ScopeEmbedder(_BackboneEmbedder):
    """Embeds with the weights that the current scope holds at the time of each call, and never changes them.

    `names` gives the scope variable for each `state_dict` key.
    """

    def __init__(self, architecture: Architecture, names: Mapping[str, str]) -> None:
        super().__init__(architecture, Graph.build(architecture))
        for key in sorted(self.graph.tensors.keys() - names.keys()):
            raise UserError(
                f"backbone {architecture.backbone} makes its parameter {key} in evaluation mode alone"
            )
        self._sources = {tensor.name: names[key] for key, tensor in self.graph.tensors.items()}
        self._written = {variable.name for variable in ir.written_variables(self.graph.program)}

    def fetch(self, images: np.ndarray, value: ir.Value) -> np.ndarray:
        for name, source in self._sources.items():
            scope.lend(source, self._scope, name, copy=name in self._written)
        return super().fetch(images, value)
