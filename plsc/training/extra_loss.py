"""The user's own term of the loss."""

import math
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.ir import Value
from plsc.backbones.own_layer import OwnLayer, blaming, private_copy
from plsc.errors import UserError
from plsc.own_code import name_of


class ExtraLoss:
    """Builds it in the current program. `function` may be a Layer, and may make parameters."""

    def __init__(self, function: Any, embeddings: Value, labels: Value) -> None:
        program, what = paddle.static.default_main_program(), f"extra_loss {name_of(function)}"
        before, call = set(ir.variables(program)), function
        self.startup_feed: dict[str, np.ndarray] = {}
        with blaming(what, "as the program is built"):
            if isinstance(function, paddle.nn.Layer):
                own = OwnLayer(lambda: private_copy(function))
                call, self.startup_feed = own.layer, own.startup_feed()
            value = call(ir.cast(embeddings, paddle.float32), labels)
        if not isinstance(value, paddle.pir.Value) or math.prod(value.shape) != 1:
            found = (
                f"the shape {value.shape}" if isinstance(value, paddle.pir.Value) else type(value).__name__
            )
            raise UserError(f"{what} must return a tensor with one number, such as a mean, not {found}")
        self.value = value.astype("float32").reshape([])
        self.variables = sorted(set(ir.variables(program)) - before)
