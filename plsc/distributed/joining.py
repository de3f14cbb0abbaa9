"""Joining the launcher's job."""

import logging
import os
import threading

import paddle
from paddle.distributed import fleet

from passes import patches
from plsc import device as devices
from plsc import launcher, logs
from plsc.distributed import gloo_timeout, job, loopback
from plsc.errors import UserError
from plsc.process import refuse_a_fork, using_paddle

_LEAST_PADDLE = "3.3.1"

_joined = False
_joining = threading.Lock()


def init(device: str = "auto", threads: int | None = None, side_streams: bool = True) -> None:
    """Switch Paddle to static mode, and join the launcher's job if there is one. Later calls change nothing.

    Call it before you build a program with `LargeScaleClassifier`. The functions for training, embedding and
    searching do not need it.

    - `device` is `auto`, `cpu` or `gpu`.
    - `threads` is this rank's number of compute threads. The default is `OMP_NUM_THREADS`, or else an equal
      share of the host's cores.
    - `side_streams=False` runs all of a GPU's work on one stream.
    """
    join(device, threads, side_streams)
    paddle.enable_static()


def join(device: str, threads: int | None = None, side_streams: bool = True) -> None:
    """Like `init`, but Paddle stays in its current mode."""
    global _joined
    refuse_a_fork()
    with _joining, logs.keeping_the_root_logger():
        if _joined:
            if device != "auto" and devices.find(device).kind != devices.current().kind:
                raise UserError(
                    f"device is {device}, but this process already trains on the {devices.current().kind}, "
                    "and cannot change; use another process"
                )
            return
        chosen = devices.find(device)
        with using_paddle():
            _set_up(chosen, threads, side_streams)
            devices.use(chosen)
        if launcher.ranks() > 1:
            _meet_the_ranks(chosen)
        _joined = True


def _meet_the_ranks(device: devices.Device) -> None:
    """This order is the only one that works on three ranks or more."""
    was_dynamic = paddle.in_dynamic_mode()
    os.environ["PADDLE_DISTRI_BACKEND"] = device.backend
    paddle.disable_static()
    loopback.keep_job_on_it()
    paddle.distributed.init_parallel_env()
    device.connect()
    if device.backend == "gloo":
        gloo_timeout.lengthen()
    paddle.enable_static()
    fleet.init(is_collective=True, log_level="WARNING")
    job.join(fleet.worker_index(), fleet.worker_num())
    if was_dynamic:
        paddle.disable_static()


def device_for_inference(name: str) -> devices.Device:
    """A device that is ready to run programs. Paddle's mode and default device stay, and no job is joined."""
    if _joined and name in ("auto", devices.current().kind.lower()):
        return devices.current()
    with using_paddle():
        chosen = devices.find(name)
        before = paddle.get_device()
        _set_up(chosen, None, False)
        paddle.set_device(before)
    return chosen


def _set_up(device: devices.Device, threads: int | None, side_streams: bool) -> None:
    _require_version()
    device.set_up(threads, side_streams)
    patches.install()
    logging.getLogger("paddle.base.executor").setLevel(logging.WARNING)
    # Ops run in program order on the calling thread. On a CPU they then share one pool of OpenMP threads;
    # the executor's own workers would each start a pool, and the pools would spin against each other.
    paddle.set_flags({"FLAGS_enable_pir_in_executor_trace_run": True})
    # A CUDA build would otherwise write a Linear as `linear_v2`, which paddle2onnx does not know. With this,
    # both builds make the same program.
    paddle.set_flags({"FLAGS_use_legacy_linear": True})


def _require_version() -> None:
    try:
        paddle.utils.require_version(_LEAST_PADDLE)
    except Exception as error:  # Paddle raises a plain `Exception` here.
        raise UserError(
            f"plsc needs Paddle {_LEAST_PADDLE}, and this is {paddle.__version__}: "
            "install plsc again with its `cpu` or `gpu` extra"
        ) from error


def require_joined() -> None:
    """Refuse to build a one-rank program inside a job of several."""
    if not _joined and launcher.ranks() > 1:
        raise UserError("call plsc.init() before building a program under the launcher")
    if paddle.in_dynamic_mode():
        raise UserError("plsc builds static programs: call plsc.init() first")
