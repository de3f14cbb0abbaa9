"""Running a backbone in mixed precision."""

import logging
from collections.abc import Callable, Sequence

import paddle

from passes import ir
from passes.ir import Value
from plsc import device
from plsc.distributed import job
from plsc.errors import UserError

log = logging.getLogger("plsc")

# Paddle would keep these in float32, because their weights are, and convert each image on the way in and out.
_ALSO_HALF = {"prelu", "depthwise_conv2d"}


def embed(
    backbone: Callable[[Value], Value],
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
    here = device.current()
    if enabled and not here.half_types:
        if job.rank() == 0:
            log.warning("fp16: True on a CPU computes in float32; only the loss scaling runs")
        enabled = False
    if enabled and dtype not in here.half_types:
        raise UserError(f"this GPU cannot compute in {dtype} ({here.description()}): use amp_dtype: float16")
    if here.planned_half:
        return backbone(images).astype(dtype)
    return autocast(backbone, images, dtype, white_list, black_list) if enabled else backbone(images)


def autocast(
    layer: Callable[[Value], Value],
    x: Value,
    dtype: str,
    white_list: Sequence[str] = (),
    black_list: Sequence[str] = (),
) -> Value:
    half = (_ALSO_HALF - set(black_list)) | set(white_list)
    bias_dtype = "float32" if "conv2d" in black_list else dtype
    with paddle.amp.auto_cast(True, half, set(black_list), "O1", dtype), ir.convolution_biases_in(bias_dtype):
        return layer(x).astype(dtype)
