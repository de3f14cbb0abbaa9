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
    """The backbone's features. Its parameters stay float32, and so serve as the master weights."""
    if enabled and not job.on_gpu():
        if job.rank() == 0:
            log.warning("fp16: True on a CPU computes in float32; only the loss scaling runs")
        enabled = False
    with paddle.amp.auto_cast(enabled, set(white_list), set(black_list), "O1", dtype):
        return backbone(images).astype("float32")
