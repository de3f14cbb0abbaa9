"""The teacher's part of the training program."""

import paddle

from passes import ir
from passes.ir import Value
from plsc import device, precision, scope
from plsc.backbones.blocks import projection
from plsc.backbones.network import Network
from plsc.settings import Settings
from plsc.training.feeding import StagedBatch
from plsc.training.teacher import Teacher


class Distillation:
    """Build it before the student's forward pass, which can then reuse the memory of the teacher's."""

    def __init__(self, settings: Settings, teacher: Teacher, batch: StagedBatch, layout: str) -> None:
        self.variables: list[str] = []  # those that train
        self._weights = {}
        self._targets: Value = batch.targets
        if batch.targets is not None or not teacher.network:
            return
        architecture, weights = teacher.network
        network = Network(architecture, data_format=layout)
        network.eval()
        for key, tensor in network.tensors().items():
            tensor.trainable, tensor.stop_gradient = False, True
            self._weights[tensor.name] = weights[key]
        images, is_half = batch.images_for(teacher.model.preprocessing), bool(device.current().half_types)
        self._targets = precision.embed(network, images, enabled=is_half, dtype=settings.amp_dtype)

    def cosine(self, features: Value) -> Value:
        """The mean over the batch. A student of another size learns a projection, which is not part of it."""
        program = paddle.static.default_main_program()
        before = set(ir.variables(program))
        own = projection(features.shape[1], self._targets.shape[1])(ir.cast(features, paddle.float32))
        self.variables = sorted(set(ir.variables(program)) - before)
        return (_unit(own) * _unit(ir.cast(self._targets, paddle.float32)).detach()).sum(1).mean()

    def load(self) -> None:
        """After the startup program has run."""
        for name, values in self._weights.items():
            scope.write(name, values)
        self._weights = {}


def _unit(rows: Value) -> Value:
    return rows * paddle.rsqrt(rows.square().sum(1, keepdim=True) + 1e-12)
