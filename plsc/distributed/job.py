"""Joining the launcher's job, and exchanges between ranks outside the training program."""

import json
import logging
import os
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle import _C_ops
from paddle.distributed import fleet

from plsc.distributed import cpu
from plsc.errors import UserError

_place: Any = None
_rank, _world_size = 0, 1


def init(device: str = "auto", threads: int | None = None) -> None:
    """Enter static mode, and join the launcher's job if there is one. Later calls change nothing.

    `device` is `auto`, `cpu` or `gpu`. `threads` is this rank's number of compute threads; by default
    OMP_NUM_THREADS, or an equal share of this host's cores.
    """
    global _place, _rank, _world_size
    on_gpu = _wants_gpu(device)
    if _place is not None:
        paddle.enable_static()
        return
    launched = int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) > 1
    gpu = os.environ.get("FLAGS_selected_gpus", "0").split(",")[0]  # noqa: SIM112
    paddle.set_device(f"gpu:{gpu}" if on_gpu else "cpu")
    # This order is the only one that works on three ranks or more.
    if launched:
        os.environ["PADDLE_DISTRI_BACKEND"] = "nccl" if on_gpu else "gloo"
        paddle.disable_static()
        paddle.distributed.init_parallel_env()
    paddle.enable_static()
    if launched:
        fleet.init(is_collective=True, log_level="WARNING")
        _rank, _world_size = fleet.worker_index(), fleet.worker_num()
    _place = paddle.CUDAPlace(int(gpu)) if on_gpu else paddle.CPUPlace()
    logging.getLogger("paddle.base.executor").setLevel(logging.WARNING)
    # Ops run in program order on the calling thread. On a CPU they then share one pool of OpenMP threads;
    # the executor's own workers would each start a pool, and the pools would spin against each other.
    paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
    if not on_gpu:
        cpu.tune(threads or cpu.default_threads(launched, ranks_on_this_host()))


def rank() -> int:
    return _rank


def world_size() -> int:
    return _world_size


def ranks_on_this_host() -> int:
    return int(os.environ.get("PADDLE_LOCAL_SIZE", "1"))


def place() -> Any:
    return paddle.CPUPlace() if _place is None else _place


def on_gpu() -> bool:
    return isinstance(_place, paddle.CUDAPlace)


def require_joined() -> None:
    """Refuse to build a one-rank program inside a job of several."""
    if _place is None and int(os.environ.get("PADDLE_TRAINERS_NUM", "1")) > 1:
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
        gathered = _C_ops.all_gather(paddle.static.data("words", [-1], "int64"), 0, _world_size)
    return paddle.static.Executor(_place), program, paddle.static.Scope(), gathered


def _wants_gpu(device: str) -> bool:
    if device not in ("auto", "cpu", "gpu"):
        raise UserError(f"device must be auto, cpu or gpu, not {device!r}")
    built_for_gpu = paddle.device.is_compiled_with_cuda()
    present = built_for_gpu and paddle.device.cuda.device_count() > 0
    if device == "gpu" and not built_for_gpu:
        raise UserError(
            "device: gpu needs Paddle's GPU build: pip uninstall paddlepaddle; pip install "
            "paddlepaddle-gpu==3.3.1 -i INDEX, with the INDEX that Paddle's install guide gives for your CUDA"
        )
    if device == "gpu" and not present:
        raise UserError("device: gpu, but no GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return present and device != "cpu"
