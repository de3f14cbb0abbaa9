"""Joining the launcher's job, and exchanges between ranks outside the training program."""

import json
import logging
import os
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle.distributed import fleet

from passes import ir
from plsc import device as devices
from plsc import launcher
from plsc.errors import UserError
from plsc.launcher import ranks_on_this_host as ranks_on_this_host

_joined = False
_rank, _world_size = 0, 1


def init(device: str = "auto", threads: int | None = None, side_streams: bool = True) -> None:
    """Enter static mode, and join the launcher's job if there is one. Later calls change nothing.

    `device` is `auto`, `cpu` or `gpu`. `threads` is this rank's number of compute threads; by default
    OMP_NUM_THREADS, or an equal share of this host's cores. `side_streams=False` keeps a GPU to one stream.
    """
    global _joined, _rank, _world_size
    chosen = devices.find(device)
    if _joined:
        paddle.enable_static()
        return
    chosen.set_up(threads, side_streams)
    devices.use(chosen)
    # This order is the only one that works on three ranks or more.
    if launcher.ranks() > 1:
        os.environ["PADDLE_DISTRI_BACKEND"] = chosen.backend
        paddle.disable_static()
        paddle.distributed.init_parallel_env()
        chosen.connect()
    paddle.enable_static()
    if launcher.ranks() > 1:
        fleet.init(is_collective=True, log_level="WARNING")
        _rank, _world_size = fleet.worker_index(), fleet.worker_num()
    _joined = True
    logging.getLogger("paddle.base.executor").setLevel(logging.WARNING)
    # Ops run in program order on the calling thread. On a CPU they then share one pool of OpenMP threads;
    # the executor's own workers would each start a pool, and the pools would spin against each other.
    paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
    # A CUDA build would otherwise write a Linear as `linear_v2`, which paddle2onnx does not know. With this,
    # both builds make the same program.
    paddle.set_flags({"FLAGS_use_legacy_linear": True})


def rank() -> int:
    return _rank


def world_size() -> int:
    return _world_size


def place() -> Any:
    return devices.current().place


def on_gpu() -> bool:
    return devices.current().kind == "GPU"


def require_joined() -> None:
    """Refuse to build a one-rank program inside a job of several."""
    if not _joined and launcher.ranks() > 1:
        raise UserError("call plsc.init() before building a program under the launcher")
    if paddle.in_dynamic_mode():
        raise UserError("plsc builds static programs: call plsc.init() first")


def barrier() -> None:
    if _world_size > 1:
        _all_gather_bytes(np.zeros(8, np.uint8))


def all_gather_array(array: np.ndarray) -> list[np.ndarray]:
    """Every rank's array, in rank order. The arrays may differ in their first dimension only."""
    if _world_size == 1:
        return [array]
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    sizes = _all_gather_bytes(np.array([data.size, len(array)], np.int64).view(np.uint8)).view(np.int64)
    padded = np.zeros((sizes[:, 0].max() // 8 + 1) * 8, np.uint8)
    padded[: data.size] = data
    return [
        row[:size].view(array.dtype).reshape(length, *array.shape[1:])
        for row, (size, length) in zip(_all_gather_bytes(padded), sizes, strict=True)
    ]


def all_gather_json(value: Any) -> list[Any]:
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in all_gather_array(encoded)]


def _all_gather_bytes(data: np.ndarray) -> np.ndarray:
    executor, program, scope, gathered = _exchange()
    (result,) = executor.run(program, {"words": data.view(np.int64)}, [gathered], scope=scope)
    return result.view(np.uint8).reshape(_world_size, -1)


@cache
def _exchange() -> tuple[Any, Any, Any, Any]:
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        gathered = ir.all_gather(paddle.static.data("words", [-1], "int64"), _world_size)
    return paddle.static.Executor(place()), program, paddle.static.Scope(), gathered
