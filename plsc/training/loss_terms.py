"""What the training program adds to the head's loss: the distance to a teacher, and the user's own term."""

import math
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from passes.matching.table import Lookup
from plsc import device, precision, scope
from plsc.backbones.blocks import projection
from plsc.backbones.lookups import rows_of
from plsc.backbones.network import Network
from plsc.backbones.own_layer import OwnLayer, blaming, private_copy
from plsc.errors import UserError
from plsc.own_code import name_of
from plsc.step.feeding import StagedBatch
from plsc.training.teacher import Teacher


class Distillation:
    """Build it before the student's forward pass, which can then reuse the memory of the teacher's."""

    def __init__(self, teacher: Teacher, batch: StagedBatch, layout: str, amp_dtype: str) -> None:
        self.variables: list[str] = []  # those that train
        self._weights = {}
        self._targets: Value = batch.targets
        if batch.targets is not None or not teacher.network:
            return
        architecture, weights = teacher.network
        network = Network(architecture, data_format=layout)
        network.eval()
        for key, tensor in network.tensors().items():
            tensor.trainable = False
            tensor.stop_gradient = True
            self._weights[tensor.name] = weights[key]
        images = batch.images_for(teacher.model.preprocessing)
        is_half = bool(device.current().half_types)
        self._targets = precision.embed(network, images, enabled=is_half, dtype=amp_dtype)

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


class ExtraLoss:
    """Builds the user's term in the current program. `function` may be a Layer, and may make parameters."""

    def __init__(self, function: Any, embeddings: Value, labels: Value, num_classes: int) -> None:
        program = paddle.static.default_main_program()
        what = f"extra_loss {name_of(function)}"
        before = set(ir.variables(program))
        call = function
        self.startup_feed: dict[str, np.ndarray] = {}
        with blaming(what, "as the program is built"):
            if isinstance(function, paddle.nn.Layer):
                own = OwnLayer(lambda: private_copy(function))
                call = own.layer
                self.startup_feed = own.startup_feed()
            value = call(ir.cast(embeddings, paddle.float32), labels)
        if not isinstance(value, paddle.pir.Value) or math.prod(value.shape) != 1:
            found = (
                f"the shape {value.shape}" if isinstance(value, paddle.pir.Value) else type(value).__name__
            )
            raise UserError(f"{what} must return a tensor with one number, such as a mean, not {found}")
        for lookup in filter(None, map(Lookup.match, ir.users(labels))):
            is_table = lookup.source.persistable and lookup.source.ndim == 2
            if is_table and num_classes - 1 not in rows_of(lookup):
                raise UserError(
                    f"{what} looks up {num_classes:,} labels in a table of {rows_of(lookup).stop:,} rows"
                )
        self.value = value.astype("float32").reshape([])
        self.variables = sorted(set(ir.variables(program)) - before)


def _unit(rows: Value) -> Value:
    return rows * paddle.rsqrt(rows.square().sum(1, keepdim=True) + 1e-12)
