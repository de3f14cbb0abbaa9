"""One lock for what Paddle keeps for the whole process: default programs, names, scope and random seed."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import paddle

from passes import ir
from plsc.errors import UserError

_turn = threading.RLock()
# Whoever waits for the turn holds this, so that a run cannot take every turn for its steps.
_next_in_line = threading.Lock()
_holder: int | None = None
_user: int | None = None  # the process that has used Paddle


def refuse_a_fork() -> None:
    """Call it before any use of Paddle."""
    global _user
    _user = _user or os.getpid()
    if _user != os.getpid():
        raise UserError(
            "this process was forked from one that had used Paddle, whose threads a fork does not copy. Load "
            "the model after the fork, start the process with `spawn`, or use an ONNX export"
        )


@contextmanager
def using_paddle() -> Iterator[None]:
    """Wait for this thread's turn. Inside, it is in static mode, whatever its caller has set."""
    global _holder
    refuse_a_fork()
    before = _holder if _holder == threading.get_ident() else None
    if before:
        _turn.acquire()
    else:
        with _next_in_line:
            _turn.acquire()
    try:
        _holder = threading.get_ident()
        with ir.static_mode(), paddle.enable_grad():
            yield
    finally:
        _holder = before
        _turn.release()


@contextmanager
def keeping_the_random_state() -> Iterator[None]:
    """A run seeds Paddle's generators in every step. Its caller's numbers go on as before."""
    devices = [name for name in {"cpu", paddle.get_device()} if name.startswith(("cpu", "gpu"))]
    states = {name: paddle.get_rng_state(name) for name in devices}
    try:
        yield
    finally:
        with suppress(UserError), using_paddle():
            for name, state in states.items():
                paddle.set_rng_state(state, name)
