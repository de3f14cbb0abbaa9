"""A step's inputs. Images go to the device as bytes, a step ahead, while the device is busy."""

from collections.abc import Sequence
from typing import Any

import paddle

from passes import ir
from passes.ir import Value, host_tensor
from plsc import device, scope
from plsc.data import Batch
from plsc.declarations.values import sides
from plsc.preprocessing import MIDDLE_GREY, ArrayKind, Preprocessing
from plsc.step.variables import create_scratch


def fed(name: str, shape: Sequence[int], dtype: Any) -> Value:
    """What is to be fed as a `host_tensor`. Feeding an array would wait for the device."""
    return device.current().upload(ir.host_data(name, shape, dtype))


class StagedBatch:
    """A batch in the device's memory. Each run trains on the one that the run before it left there."""

    def __init__(self, batch_size: int, takes: Preprocessing) -> None:
        kind = takes.array or ArrayKind("uint8", (*sides(takes.image_size), 3))
        self._pixels = create_scratch([batch_size, *kind.shape], kind.dtype)
        self._labels = create_scratch([batch_size], "int64")
        # Copies, since the backward pass reads them after the next batch has come.
        self.labels = paddle.assign(self._labels)
        if takes.array:
            self.images = paddle.assign(self._pixels)
        else:
            grey = paddle.full([1], MIDDLE_GREY, "float32")
            self.images = (self._pixels.transpose([0, 3, 1, 2]).astype("float32") - grey) / grey

    def receive_next(self) -> None:
        """Emit the copies. After the forward pass, the device has enough queued to hide them."""
        for name, variable in (("next_pixels", self._pixels), ("next_labels", self._labels)):
            paddle.assign(fed(name, variable.shape, variable.dtype), variable)

    def put(self, batch: Batch) -> None:
        scope.write(self._pixels.name, batch.images)
        scope.write(self._labels.name, batch.labels)

    @staticmethod
    def feed(following: Batch) -> dict[str, Any]:
        return {"next_pixels": host_tensor(following.images), "next_labels": host_tensor(following.labels)}
