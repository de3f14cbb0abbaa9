"""Running a backbone in mixed precision."""

import logging
from collections.abc import Sequence

import paddle

from passes.ir import Value
from plsc.distributed import job

log = logging.getLogger("plsc")


def embed(
    backbone: paddle.nn.Layer,
    images: Value,
    *,
    enabled: bool,
    dtype: str = "float16",
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
) -> Value:
    """The backbone's features. Its parameters stay float32, and so serve as the master weights.

    The features come in `dtype`, which tells the head to multiply on tensor cores.
    """
    if enabled and not job.on_gpu():
        if job.rank() == 0:
            log.warning("fp16: True on a CPU computes in float32; only the loss scaling runs")
        enabled = False
    return autocast(backbone, images, dtype, white_list, black_list) if enabled else backbone(images)


def autocast(
    layer: paddle.nn.Layer,
    x: Value,
    dtype: str,
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
) -> Value:
    with paddle.amp.auto_cast(True, set(white_list), set(black_list), "O1", dtype):
        return layer(x).astype(dtype)
