"""What a GPU would not take, the simulated GPU does not take either."""

import ctypes
import os
import signal

import numpy as np
import paddle
import pytest

from passes import ir
from passes.ir import host_tensor
from plsc import scope


def run(result, **feed):
    return paddle.static.Executor().run(feed=feed, fetch_list=[result])[0]


def signal_that_ends(work):
    if not (child := os.fork()):
        for number in (signal.SIGSEGV, signal.SIGABRT):
            signal.signal(number, signal.SIG_DFL)
        try:
            work()
        finally:
            os._exit(0)
    return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_the_host_cannot_touch_device_memory():
    scope.write("numbers", np.arange(4))
    address = paddle.static.global_scope().find_var("numbers").get_tensor()._ptr()
    assert signal_that_ends(lambda: ctypes.string_at(address, 8)) == signal.SIGSEGV
    np.testing.assert_array_equal(scope.read("numbers"), np.arange(4))


def misplaced(card, shape):
    """A feed that the executor takes to be on the card, and a value for it that is not."""
    place = paddle.base.core.Place()
    place.set_place(card.place)
    return ir.ops.data("x", shape, paddle.float32, place), host_tensor(np.ones(shape, np.float32))


def test_a_stock_kernel_refuses_a_host_pointer(card):
    x, value = misplaced(card, [2])
    with pytest.raises(OSError, match="kernel tanh float32 was given a host pointer"):
        run(x.tanh(), x=value)


def test_a_cuda_kernel_refuses_a_host_pointer(card, capfd):
    card.load_kernels("head")
    velocity, value = misplaced(card, [4, 4])
    statistics, *_ = card.call(
        "softmax",
        **{
            "features": paddle.ones([1, 4]),
            "target": paddle.zeros([1], "int64"),
            "table": paddle.ones([4, 4]),
        },
        **{
            "first": velocity,
            "last_step": paddle.zeros([4], "int32"),
            "products": paddle.ones([1, 4], "float64"),
        },
        **{
            "sub_centers": 1,
            "scale": 1.0,
            "threshold": 0.0,
            "normalize": True,
            "cache_bytes": 0,
            "half_products": False,
        },
    )
    assert signal_that_ends(lambda: run(statistics, x=value)) == signal.SIGABRT
    assert "kernel cuda was given a host pointer" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: paddle.digamma(paddle.ones([2])), "no GPU kernel is listed for digamma in float32"),
        (lambda: paddle.concat([paddle.ones([2]).astype("int8")] * 2), "listed for concat in int8"),
        (
            lambda: ir.ops.prelu(paddle.ones([1, 2], "float16"), paddle.ones([1]), "NCHW", "all"),
            "prelu cannot mix float32 with a half type",
        ),
        (lambda: ir.ops.all_gather(paddle.ones([2]), 0, 1), "the ring has no communicator"),
    ],
)
def test_an_op_that_a_gpu_cannot_run_fails(build, message):
    with pytest.raises(OSError, match=message):
        run(build())


def test_reading_another_streams_work_without_an_event_is_a_race(card):
    card.load_kernels("head")
    inputs = {"labels": paddle.zeros([2], "int64"), "step": paddle.ones([1], "int64"), "stream": 0}
    index, _ = card.call("sample", **inputs, first_class=0, classes=50, quota=10, aside=True)
    with pytest.raises(OSError, match="races with another stream; before it came kernel cuda"):
        run(index + index)


def test_copies_and_waits_are_counted(card):
    x = paddle.static.data("x", [3])
    scope.write("anything", np.ones(1))  # which waits for the work of earlier tests
    card.take_log()
    assert run(x + x, x=np.ones(3, np.float32)).tolist() == [2, 2, 2]
    log = [(entry.kind, entry.name) for entry in card.take_log() if entry.kind != "join"]
    fed = [("upload", "12"), ("wait", "blocking copy")]
    fetched = [("download", "12"), ("wait", "download")]
    assert log == [*fed, ("kernel", "add float32"), *fetched]
