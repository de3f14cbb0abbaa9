"""A backbone as a function from preprocessed images to embeddings, outside the training program."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import numpy as np
import paddle

from passes import ir, patches
from plsc import device, scope
from plsc.backbones.graph import INPUT_NAME, Graph
from plsc.backbones.native import native_backbone_pass
from plsc.backbones.registry import Architecture
from plsc.errors import UserError
from plsc.kernels.build import KernelsUnavailable


class _BackboneEmbedder:
    """The backbone in evaluation mode, with a program and a scope of its own."""

    def __init__(self, architecture: Architecture, graph: Graph, native: bool) -> None:
        self.image_size = architecture.image_size
        self.embedding_size = architecture.embedding_size
        self.graph, self._native = graph, native
        self._scope = paddle.static.Scope()
        self._executor = paddle.static.Executor(device.current().place)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return self._run(*self._fast, images)

    def fetch(self, images: np.ndarray, value: ir.Value) -> np.ndarray:
        """Any value of `graph.program`."""
        return self._run(self.graph.program, value, images)

    @cached_property
    def _fast(self) -> tuple[ir.Program, ir.Value]:
        """A copy of the program, and its embedding. The graph itself must stay fit for export."""
        program, copies = ir.clone(self.graph.program)
        if self._native and device.current().has_native_backbone:
            with suppress(KernelsUnavailable):
                native_backbone_pass(program, fetchable=[])
        patches.speed_up(program)
        return program, copies.look_up(self.graph.embedding)

    def _run(self, program: ir.Program, value: ir.Value, images: np.ndarray) -> np.ndarray:
        return self._executor.run(program, {INPUT_NAME: images}, [value], scope=self._scope)[0]


class WeightsEmbedder(_BackboneEmbedder):
    """Embeds with saved weights, given by their `state_dict` keys. `network` spares an import."""

    def __init__(
        self, architecture: Architecture, weights: Mapping[str, np.ndarray], network: bytes | None = None
    ) -> None:
        super().__init__(architecture, Graph.load(network) if network else Graph.build(architecture), True)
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

    def __init__(self, architecture: Architecture, names: Mapping[str, str], native: bool = False) -> None:
        super().__init__(architecture, Graph.build(architecture), native)
        for key in sorted(self.graph.tensors.keys() - names.keys()):
            raise UserError(
                f"backbone {architecture.backbone} makes its parameter {key} in evaluation mode alone"
            )
        self._sources = {tensor.name: names[key] for key, tensor in self.graph.tensors.items()}
        self._written = {variable.name for variable in ir.written_variables(self.graph.program)}

    def _run(self, program: ir.Program, value: ir.Value, images: np.ndarray) -> np.ndarray:
        for name, source in self._sources.items():
            scope.lend(source, self._scope, name, copy=name in self._written)
        return super()._run(program, value, images)
