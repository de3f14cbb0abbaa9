"""What rank 0 prints: notes, and a progress bar with loss, images/s and time left. train.log keeps it."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from tqdm import tqdm

from plsc.progress import SECONDS_BETWEEN_LINES
from plsc.training.reporting.metrics import Record

_SLOW_SECONDS = 10.0
LOG = "train.log"
_LAYOUT = "step {n_fmt}/{total_fmt} {percentage:3.0f}%|{bar:10}| {remaining} left{postfix}"


class _ToTheLog(logging.Handler):
    """Takes the warnings of the `plsc` logger into the train.log of the run in whose thread they arise."""

    def emit(self, record: logging.LogRecord) -> None:
        if console := _current.get():
            console.note(f"warning: {record.getMessage()}")
        # Being a handler, this one would silence Python's last resort where the caller has set up no logging.
        if logging.getLogger("plsc").handlers == [self] and not logging.root.handlers and logging.lastResort:
            logging.lastResort.handle(record)


_current: ContextVar["Console | None"] = ContextVar("console", default=None)
_TO_THE_LOG = _ToTheLog(logging.WARNING)


class Console:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._unwritten: list[str] = []
        self._log: Path | None = None
        self._bar: tqdm | None = None

    def __enter__(self) -> "Console":
        logging.getLogger("plsc").addHandler(_TO_THE_LOG)
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.end_bar()
        _current.reset(self._token)

    def say(self, text: object) -> None:
        self.note(text)
        if self._shown:
            tqdm.write(str(text), file=sys.stdout)
            sys.stdout.flush()

    def warn(self, text: str) -> None:
        """Warn of something that all ranks notice alike. Only rank 0 prints it."""
        if self._shown:
            logging.getLogger("plsc").warning(text)

    @contextmanager
    def if_slow(self, doing: str, reason: str) -> Iterator[None]:
        """If the work inside takes long, say that it is under way, and afterwards how long it took."""
        start = time.monotonic()
        timer = threading.Timer(_SLOW_SECONDS, self.say, [f"{doing} is under way; {reason}"])
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
        seconds = time.monotonic() - start
        if seconds >= _SLOW_SECONDS:
            self.say(f"{doing} took {seconds:.0f} s")

    def log_to(self, output: Path) -> None:
        self._log = output / LOG
        self.note("")

    def note(self, text: object) -> None:
        """Write to train.log only. A full disk is ignored here, since the writes that matter report it."""
        if self._shown:
            self._unwritten += [f"{time.strftime('%F %T')} {line}\n" for line in str(text).splitlines()]
        if self._log:
            lines = self._unwritten
            self._unwritten = []
            with suppress(OSError), self._log.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(lines)

    def start_bar(self, step: int, last_step: int) -> None:
        self._first = step
        self._last = last_step
        self._started = time.monotonic()
        self._printed = -float("inf")
        if self._shown and sys.stdout.isatty():
            self._bar = tqdm(initial=step, total=last_step, bar_format=_LAYOUT, smoothing=0, file=sys.stdout)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, record: Record) -> None:
        loss = "not finite" if record["loss"] is None else f"{record['loss']:.4g}"
        shown = {
            "train_accuracy": "accuracy {:.1%}",
            "center_angle": "angle {:.1f}",
            "embedding_norm": "norm {:.3g}",
            "teacher_cosine": "cosine to teacher {:.3f}",
        }
        health = "".join(
            f", {form.format(record[key])}" for key, form in shown.items() if record.get(key) is not None
        )
        if record["skipped_steps"]:
            health += f", {record['skipped_steps']} skipped"
        status = (
            f"loss {loss}{health}, lr {record['lr']:.3g}, {record['images_per_second']:.0f} img/s, "
            f"step {1000 * record['step_seconds']:.0f} ms "
            f"+ data wait {1000 * record['data_wait_seconds']:.0f} ms"
        )
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
        if now - self._printed >= SECONDS_BETWEEN_LINES or record["step"] == self._last:
            self._printed = now
            line = tqdm.format_meter(
                n=record["step"],
                total=self._last,
                elapsed=now - self._started,
                ascii=True,
                bar_format=_LAYOUT,
                postfix=status,
                initial=self._first,
            )
            if self._bar is None:
                self.say(line)
            else:
                self.note(line)

    def end_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
