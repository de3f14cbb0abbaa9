"""How a run ends early: by agreement between its ranks, or by a deadline if one is dead or stalled."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from plsc.data import WorkerError
from plsc.distributed import job
from plsc.errors import Aborted, UserError

# What a rank tells the others with each run of the program.
GO_ON, STOP, NO_DATA = range(3)
_TAKEN = (signal.SIGTERM, signal.SIGINT)


class StoppedByCaller(UserError):
    """The caller's own code raised `error`. The run saves first, and `plsc.train` then raises that error."""

    def __init__(self, reason: str, error: BaseException) -> None:
        super().__init__(reason)
        self.error = error


class Stop:
    """This rank's reason to end the run. Inside this context, SIGTERM and SIGINT only give it one."""

    def __init__(self, launcher: int | None, passes_signals_on: bool = False) -> None:
        self.has_failed = False  # Unlike a signal, a failure is raised even after the last step.
        self.lacks_data = False
        self.is_impatient = False  # A second Ctrl-C has come.
        self._launcher = launcher
        self._passes_signals_on = passes_signals_on
        self._process = os.getpid()
        self._reason: UserError | Aborted | None = None
        self._signal = 0
        self._is_in_a_step = False

    def __enter__(self) -> "Stop":
        # Only the main thread may set handlers; a run on another thread leaves signals to its host program.
        numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
        wanted = (number for number in numbers if number in _TAKEN or callable(signal.getsignal(number)))
        self._handlers: dict[int, Any] = {number: signal.signal(number, self._handle) for number in wanted}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._handlers.items():
            # The launcher sends SIGTERM three times, and the later ones must not cut the ending short.
            is_ignored = number in _TAKEN and self._signal and self._launcher
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_IGN if is_ignored else handler)
        if self._signal and self._passes_signals_on:
            # An error takes the place of Python's own handling. The caller's handler still has to hear.
            is_usual = self._handlers[self._signal] in (signal.SIG_DFL, signal.default_int_handler)
            if not kind or not is_usual:
                signal.raise_signal(self._signal)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, WorkerError):
            error = Aborted(f"rank {job.rank()}'s {error}")
        if not self.has_failed:
            if isinstance(error, UserError | Aborted):
                self._reason = error
            else:
                self._reason = StoppedByCaller(repr(error), error)
        self.has_failed = True

    @property
    def news(self) -> int:
        # Ranks outlive a killed launcher, and would hold the output against the job's next start.
        if self._launcher and os.getppid() != self._launcher:
            self._reason = self._reason or Aborted("stopped by the launcher's end", 128 + signal.SIGHUP)
        if self.lacks_data:
            return NO_DATA
        return STOP if self._reason else GO_ON

    @contextmanager
    def in_a_step(self) -> Iterator[None]:
        """What the caller's signal handlers raise has to wait, or weights and progress would disagree."""
        self._is_in_a_step = True
        try:
            yield
        finally:
            self._is_in_a_step = False

    def raise_on_every_rank(self, step: int, saved: str) -> NoReturn:
        own = self._reason
        described = [type(own).__name__, str(own), getattr(own, "status", 1)] if own else None
        reasons = job.all_gather_json(described)
        kind, text, status = next(filter(None, reasons))
        if kind == Aborted.__name__:
            raise Aborted(f"{text} after step {step}{saved}. Continue with --resume True", status)
        if kind == StoppedByCaller.__name__:
            raise own if isinstance(own, StoppedByCaller) else StoppedByCaller(text, Aborted(text))
        raise UserError(f"{text}{saved}")

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:  # The caller has forked, and its child is not ours to keep alive.
            signal.signal(number, self._handlers[number])
            signal.raise_signal(number)
        elif number == signal.SIGINT and self._signal == signal.SIGINT:
            self.is_impatient = True
            raise KeyboardInterrupt
        elif number in _TAKEN:
            self._signal = number
            self._reason = self._reason or Aborted(f"stopped by {signal.Signals(number).name}", 128 + number)
        else:
            try:
                self._handlers[number](number, frame)
            except BaseException as error:
                if not self._is_in_a_step:
                    raise
                self.fail(error)


class Watchdog:
    """Calls `on_stall` with the reason when `beat` has not been called for `seconds`."""

    def __init__(self, seconds: int, on_stall: Callable[[str], None]) -> None:
        self.doing: str | None = None  # While it is None, there is no deadline.
        self._seconds = seconds
        self._on_stall = on_stall
        self._idle = 0
        self._finished = threading.Event()

    def __enter__(self) -> "Watchdog":
        if self._seconds:
            threading.Thread(target=self._watch, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()

    def beat(self, doing: str | None = None) -> None:
        self._idle = 0
        self.doing = doing or self.doing

    def pause(self) -> None:
        self.doing = None

    def _watch(self) -> None:
        # Count ticks, not the clock's time, because a job that was suspended as a whole has not stalled.
        while not self._finished.wait(1):
            self._idle += 1
            if self.doing and self._idle == self._seconds + 1:
                self._on_stall(f"has been {self.doing} for over {self._seconds} s (stall_timeout)")
