"""This process's place in the job, and exchanges between ranks outside the training program."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import numpy as np

_joined = (0, 1)
_imagined_ranks = ContextVar("imagined_ranks", default=0)


def join(rank: int, world_size: int) -> None:
    global _joined
    _joined = (rank, world_size)


def rank() -> int:
    return 0 if _imagined_ranks.get() else _joined[0]


def world_size() -> int:
    return _imagined_ranks.get() or _joined[1]


@contextmanager
def alone(as_one_of: int = 1) -> Iterator[None]:
    """Inside, this thread waits for no other rank. It acts as the first of `as_one_of` identical ranks."""
    token = _imagined_ranks.set(as_one_of)
    try:
        yield
    finally:
        _imagined_ranks.reset(token)


def all_gather_array(array: np.ndarray) -> list[np.ndarray]:
    """Every rank's array, in rank order. The arrays may differ in their first dimension only."""
    if world_size() == 1 or _imagined_ranks.get():
        return [array] * world_size()
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    sizes = _all_gather_bytes(np.array([data.size, len(array)], np.int64).view(np.uint8)).view(np.int64)
    words = sizes[:, 0].max() // 8 + 1  # The exchange takes whole int64 words, and at least one.
    padded = np.zeros(words * 8, np.uint8)
    padded[: data.size] = data
    return [
        row[:size].view(array.dtype).reshape(length, *array.shape[1:])
        for row, (size, length) in zip(_all_gather_bytes(padded), sizes, strict=True)
    ]


def all_gather_json(value: Any) -> list[Any]:
    encoded = np.frombuffer(json.dumps(value).encode(), np.uint8)
    return [json.loads(part.tobytes()) for part in all_gather_array(encoded)]


def _all_gather_bytes(data: np.ndarray) -> np.ndarray:
    from plsc.process import using_paddle

    with using_paddle():
        workspace, program, gathered = _exchange()
        result = workspace.run(program, {"words": data.view(np.int64)}, gathered)
    return result.view(np.uint8).reshape(world_size(), -1)


@cache
def _exchange() -> tuple[Any, Any, Any]:
    import paddle

    from passes import ir
    from plsc import device, scope

    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        gathered = ir.all_gather(paddle.static.data("words", [-1], "int64"), world_size())
    return scope.Workspace(device.current().place), program, gathered
