"""The length of a run and its learning rate, as pure functions of the step."""

import math
from bisect import bisect_right

from plsc.checkpoint.manifest import Progress
from plsc.errors import UserError
from plsc.settings import Settings
from plsc.settings.values import Span


class Schedule:
    """A step is one update: `accumulate_steps` batches on every rank."""

    def __init__(self, settings: Settings, world_size: int, images: int, start: Progress) -> None:
        self._settings = settings
        global_batch = settings.batch_size * world_size
        self.images_per_step = global_batch * settings.accumulate_steps
        self.batches_per_epoch = images // global_batch
        if not self.batches_per_epoch:
            raise UserError(
                f"batch_size {settings.batch_size} on {world_size} rank(s) takes {global_batch} images a "
                f"step, but the data has only {images}"
            )
        self.base_rate = settings.lr * self.images_per_step / settings.lr_batch_size

        # A run that comes back on other ranks has steps of another size, but its epochs are what they were.
        left_in_epoch = (images - start.images_in_epoch) // global_batch
        batches_done = (start.epoch + 1) * self.batches_per_epoch - left_in_epoch
        self._epoch_origin = start.step - batches_done // settings.accumulate_steps

        self.last_step = self._steps(settings.train_num)
        self._warmup_start = self._steps(Span(0, settings.warmup_num.unit))
        self.warmup_end = self._steps(settings.warmup_num)
        self._boundaries = sorted(map(self._steps, settings.decay_boundaries))
        if self.last_step < 1 and not start.step:
            raise UserError(
                f"train_num {settings.train_num} is less than a step of {self.images_per_step} images"
            )

    def rate(self, steps_done: float) -> float:
        settings = self._settings
        if settings.follow_arcface_torch:  # Its schedule counts batches.
            steps_done += 1 - 1 / settings.accumulate_steps
        if steps_done < self.warmup_end:
            return self.base_rate * (steps_done - self._warmup_start) / (self.warmup_end - self._warmup_start)
        if settings.lr_schedule == "step":
            return self.base_rate * settings.lr_decay ** bisect_right(self._boundaries, steps_done)
        share = min(1.0, (steps_done - self.warmup_end) / max(1, self.last_step - self.warmup_end))
        if settings.lr_schedule == "polynomial":
            return self.base_rate * (1 - share) ** settings.lr_power
        return self.base_rate * (1 + math.cos(math.pi * share)) / 2

    def _steps(self, span: Span) -> int:
        if (span.unit or self._settings.train_unit) == "step":
            return round(span.count)
        batches = round(span.count * self.batches_per_epoch)
        return self._epoch_origin + batches // self._settings.accumulate_steps
