"""A backbone as a function from preprocessed images to embeddings, outside the training program."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np
import paddle

from passes import ir, patches
from plsc import device, fusion, scope
from plsc.backbones.graph import Graph
from plsc.backbones.lookups import LookupCheck
from plsc.backbones.registry import Architecture
from plsc.errors import UserError
from plsc.kernels.build import KernelsUnavailable
from plsc.process import using_paddle

# Each part reads all the weights again.
_FEWEST_IMAGES_IN_A_PART = 8


class _BackboneEmbedder:
    """The backbone in evaluation mode, with a program and a scope of its own."""

    def __init__(
        self, architecture: Architecture, graph: Graph, families: Collection[str], here: device.Device
    ) -> None:
        self.image_size = architecture.image_size
        self.embedding_size = architecture.embedding_size
        self.graph = graph
        self._families = families
        self._device = here
        self._fast: tuple[ir.Program, ir.Value] | None = None
        with using_paddle():
            self.workspace = scope.Workspace(here.place)
            self.check = LookupCheck(graph.program, graph.image)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        with using_paddle():
            self.check(images)
            if self._fast is None:
                self._fast = self._made_fast()
            program, embedding = self._fast
            return np.concatenate([self._run(program, embedding, part) for part in self._parts(images)])

    def _parts(self, images: np.ndarray) -> list[np.ndarray]:
        most = self._device.values_to_embed_at_once
        if not most or images.size <= most:
            return [images]
        count = max(most // images[0].size, _FEWEST_IMAGES_IN_A_PART)
        return [images[start : start + count] for start in range(0, len(images), count)]

    def fetch(self, images: np.ndarray, value: ir.Value) -> np.ndarray:
        """Any value of `graph.program`."""
        with using_paddle():
            return self._run(self.graph.program, value, images)

    def _made_fast(self) -> tuple[ir.Program, ir.Value]:
        """A copy of the program, and its embedding. The graph itself must stay fit for export."""
        program, copies = ir.clone(self.graph.program)
        # A device whose kernels need a trial embeds in built-in ops.
        if not self._device.needs_trial:
            for family in sorted(self._families):
                with suppress(KernelsUnavailable):
                    list(fusion.fuse(program, self._device, {family}, fetchable=[]))
        patches.speed_up(program)
        return program, copies.look_up(self.graph.embedding)

    def _run(self, program: ir.Program, value: ir.Value, images: np.ndarray) -> np.ndarray:
        self._device.prepare_thread()
        return self.workspace.run(program, {self.graph.image.name: images}, value)


class WeightsEmbedder(_BackboneEmbedder):
    """Embeds with saved weights, given by their `state_dict` keys. `network` spares an import."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, np.ndarray],
        network: bytes | None = None,
        here: device.Device | None = None,
    ) -> None:
        graph = Graph.load(network) if network else Graph.build(architecture)
        here = here or device.current()
        super().__init__(architecture, graph, here.families, here)
        tensors = graph.tensors
        weights = {**graph.constants, **weights}
        for key in sorted(tensors.keys() | weights.keys()):
            wanted = list(tensors[key].shape) if key in tensors else "absent"
            saved = list(weights[key].shape) if key in weights else "absent"
            if wanted != saved:
                raise UserError(
                    f"tensor {key} is {saved} in the checkpoint "
                    f"but {wanted} in backbone {architecture.backbone}"
                )
        for key, tensor in tensors.items():
            scope.write_to(self.workspace.scope, self._device.place, tensor.name, weights[key])

    def save_inference_model(self, prefix: str) -> None:
        """Write PREFIX.json and PREFIX.pdiparams."""
        graph = self.graph
        with using_paddle(), paddle.static.scope_guard(self.workspace.scope):
            paddle.static.save_inference_model(
                prefix, [graph.image], [graph.embedding], self.workspace.executor, program=graph.program
            )


class ScopeEmbedder(_BackboneEmbedder):
    """Embeds with the weights that the current scope holds at the time of each call, and never changes them.

    `names` gives the scope variable for each `state_dict` key.
    """

    def __init__(
        self,
        architecture: Architecture,
        names: Mapping[str, str],
        families: Collection[str] = (),
        graph: Graph | None = None,
    ) -> None:
        super().__init__(architecture, graph or Graph.build(architecture), families, device.current())
        if missing := sorted(self.graph.tensors.keys() - names.keys()):
            raise UserError(
                f"backbone {architecture.backbone} makes its parameter {missing[0]} only in evaluation mode"
            )
        self._sources = {tensor.name: names[key] for key, tensor in self.graph.tensors.items()}
        self._written = {variable.name for variable in ir.written_variables(self.graph.program)}

    def _run(self, program: ir.Program, value: ir.Value, images: np.ndarray) -> np.ndarray:
        for name, source in self._sources.items():
            scope.lend(source, self.workspace.scope, name, copy=name in self._written)
        return super()._run(program, value, images)
