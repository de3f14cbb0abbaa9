"""What rank 0 prints: notes, and a progress bar with loss, images/s and time left."""

import sys
import time

from tqdm import tqdm

from plsc.training.metrics import Record

# A log file or the launcher's relay cannot redraw a line, so there the bar is printed this often.
_SECONDS_BETWEEN_LINES = 5
_LAYOUT = "step {n_fmt}/{total_fmt} {percentage:3.0f}%|{bar:10}| {remaining} left{postfix}"


class Console:
    def __init__(self, shown: bool) -> None:
        self._shown = shown
        self._bar: tqdm | None = None

    def say(self, text: object) -> None:
        if self._shown:
            tqdm.write(str(text), file=sys.stdout)
            sys.stdout.flush()

    def warn(self, text: str) -> None:
        if self._shown:
            tqdm.write(f"plsc train: warning: {text}", file=sys.stderr)

    def start_bar(self, step: int, last_step: int) -> None:
        self._first, self._last = step, last_step
        self._started, self._printed = time.monotonic(), -float("inf")
        if self._shown and sys.stdout.isatty():
            self._bar = tqdm(initial=step, total=last_step, bar_format=_LAYOUT, smoothing=0, file=sys.stdout)

    def advance(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def show(self, record: Record) -> None:
        loss = "not finite" if record["loss"] is None else f"{record['loss']:.4g}"
        status = (
            f"loss {loss}, lr {record['lr']:.3g}, {record['images_per_second']:.0f} img/s, "
            f"step {1000 * record['step_seconds']:.0f} ms "
            f"+ data wait {1000 * record['data_wait_seconds']:.0f} ms"
        )
        now = time.monotonic()
        if self._bar is not None:
            self._bar.set_postfix_str(status, refresh=False)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or record["step"] == self._last:
            self._printed = now
            elapsed = now - self._started
            self.say(
                tqdm.format_meter(
                    record["step"],
                    self._last,
                    elapsed,
                    ascii=True,
                    bar_format=_LAYOUT,
                    postfix=status,
                    initial=self._first,
                )
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
