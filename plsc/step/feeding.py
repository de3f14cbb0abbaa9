"""A step's inputs. Images go to the device as bytes, a step ahead, while the device is busy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

from passes import ir
from passes.ir import Value, host_tensor
from plsc import device, scope
from plsc.data import Batch
from plsc.data.images.decoding import resize
from plsc.preprocessing import MIDDLE_GREY, ArrayKind, Preprocessing
from plsc.settings.values import sides
from plsc.step.variables import create_scratch


def fed(name: str, shape: Sequence[int], dtype: Any) -> Value:
    """Declare an input that must be fed as a `host_tensor`. Feeding an array would wait for the device."""
    return device.current().upload(ir.host_data(name, shape, dtype))


class StagedBatch:
    """A batch in the device's memory. Each run trains on the one that the run before it left there."""

    def __init__(self, batch_size: int, takes: Preprocessing, target_size: int = 0) -> None:
        """With a `target_size`, it also holds a teacher's embeddings."""
        kind = takes.array or ArrayKind("uint8", (*sides(takes.image_size), 3))
        self._staged = {
            "images": create_scratch([batch_size, *kind.shape], kind.dtype),
            "labels": create_scratch([batch_size], "int64"),
        }
        if target_size:
            self._staged["targets"] = create_scratch([batch_size, target_size], "float32")
        # Copies, since the backward pass reads them after the next batch has come.
        self.labels = paddle.assign(self._staged["labels"])
        self.targets = paddle.assign(self._staged["targets"]) if target_size else None
        if takes.array:
            self._images = paddle.assign(self._staged["images"])
        else:
            grey = paddle.full([1], MIDDLE_GREY, "float32")
            pixels = self._staged["images"]
            planes = [0, 3, 1, 2]
            if "NHWC" in device.current().layouts:
                # The transpose comes last, where a backbone's own transpose cancels it.
                self._images = ((pixels.astype("float32") - grey) / grey).transpose(planes)
            else:
                self._images = (pixels.transpose(planes).astype("float32") - grey) / grey

    def images_for(self, network: Preprocessing) -> Value:
        """The images at that network's size, resized with its filter."""
        images = self._images
        if network.array or tuple(images.shape[2:]) == sides(network.image_size):
            return images
        rows, columns = (
            resize(np.eye(old, dtype=np.float32), (new, old), network.resize_filter).copy()
            for old, new in zip(images.shape[2:], sides(network.image_size), strict=True)
        )
        narrow = paddle.matmul(images, paddle.assign(columns), transpose_y=True).transpose([0, 1, 3, 2])
        return paddle.matmul(narrow, paddle.assign(rows), transpose_y=True).transpose([0, 1, 3, 2])

    def receive_next(self) -> None:
        """Emit the copies. After the forward pass, the device has enough queued to hide them."""
        for name, variable in self._staged.items():
            paddle.assign(fed(f"next_{name}", variable.shape, variable.dtype), variable)

    def put(self, batch: Batch) -> None:
        for name, variable in self._staged.items():
            scope.write(variable.name, getattr(batch, name))

    def feed(self, following: Batch) -> dict[str, Any]:
        return {f"next_{name}": host_tensor(getattr(following, name)) for name in self._staged}
