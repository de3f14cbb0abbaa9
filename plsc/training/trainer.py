"""The training loop."""

import copy
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from plsc import own_code
from plsc.checkpoint import Checkpoint, folder, ranking
from plsc.checkpoint.agreement import on_every_rank, on_first_rank
from plsc.checkpoint.manifest import FORMAT_VERSION, Description, Progress, StandardInput, TeacherRecord
from plsc.checkpoint.ranking import Standing, Summaries
from plsc.checkpoint.saving import save_checkpoint
from plsc.data import Batch, Loader
from plsc.distributed import job
from plsc.errors import Aborted, UserError
from plsc.training.output import recorded
from plsc.training.program import TrainingProgram
from plsc.training.reporting.advice import HealthWatch, closing_lines
from plsc.training.reporting.console import Console
from plsc.training.reporting.journal import Journal
from plsc.training.reporting.metrics import Record
from plsc.training.resolving import ResolvedRun
from plsc.training.stopping import GO_ON, NO_DATA, Stop, StoppedByCaller, Watchdog
from plsc.training.teacher import Targets
from plsc.training.validator import Validator
from plsc.training.whitening import whiten

_FIRST_STEP = "the first step", "Paddle prepares the program in it, so later steps may be faster"
_SECONDS_BETWEEN_PROJECTIONS = 300  # One can take longer than a small set's validation.


class _Diverged(Aborted):
    """The weights that led to it are not worth saving."""


@dataclass
class _Timing:
    """The time spent since the last logged step."""

    steps: int = 0
    seconds: float = 0.0
    waits: np.ndarray | float = 0.0  # for data, of each rank


@dataclass
class Trainer:
    run: ResolvedRun
    loader: Loader
    targets: Targets | None
    program: TrainingProgram
    validator: Validator
    journal: Journal
    console: Console
    stop: Stop
    watchdog: Watchdog

    def __post_init__(self) -> None:
        resumed = self.run.resumed
        self.settings = self.run.settings
        self.schedule = self.run.schedule
        self.progress = resumed.manifest.progress.model_copy() if resumed else Progress()
        self._last_saved = resumed.path if resumed else None
        self._saved_step = self.progress.step
        self._tried_to_save = self.progress.step
        self._timing = _Timing()
        self._loss_scale = 1.0
        self._next_projection = time.monotonic() + _SECONDS_BETWEEN_PROJECTIONS
        self._watch = HealthWatch(self.schedule, self.progress.step)
        self._fingerprint = self.run.dataset.fingerprint
        self._marks = self.run.dataset.marks
        # Each step whose outcome has not been read: its last batch, and the seconds that starting it took.
        self._started: deque[tuple[Batch, float]] = deque()

    def train(self) -> Path:
        """Returns the last checkpoint."""
        progress = self.progress
        last_step = self.schedule.last_step
        if self.run.resumed and progress.step >= last_step:
            self._say_that_nothing_is_done(self.run.resumed)
            return self.run.resumed.path
        try:
            self._loop()
        except BaseException as error:
            self._save_after(error)
            raise
        saved = ""
        if progress.step > self._saved_step:
            path = self._save(Standing())
            saved = f"; saved {path}"
        if progress.step < last_step or any(job.all_gather_json(self.stop.has_failed)):
            self.stop.raise_on_every_rank(progress.step, saved)
        assert self._last_saved
        self.console.end_bar()
        self.console.say(f"finished at step {progress.step}: {self._last_saved}")
        for line in closing_lines(self.settings, self._last_saved, self.journal.validations()):
            self.console.say(line)
        if progress.skipped_in_a_row:
            self.console.warn(
                f"the last {progress.skipped_in_a_row} step(s) were not finite and changed nothing"
            )
        return self._last_saved

    def _say_that_nothing_is_done(self, resumed: Checkpoint) -> None:
        self.console.say(f"the run has already ended, at step {resumed.step}: raise train_num to continue")
        if self.validator.targets and not resumed.manifest.scores:
            self.console.warn(f"{resumed.path} is not validated, so it cannot be the best checkpoint")
        if self.settings.whiten and not self.progress.is_whitened:
            self.console.warn(f"{resumed.path} is not whitened, which is done only after a run's last step")
        if resumed.path.parent.resolve() != self.settings.output_folder.resolve():
            self.console.warn(f"no step was saved, so the last checkpoint is still {resumed.path}")

    def _loop(self) -> None:
        """Train until the last step, or until any rank has a reason to stop."""
        progress = self.progress
        last_step = self.schedule.last_step
        batches = self._batches()
        on_every_rank(lambda: self._stage(next(batches)), "read the first batch")
        if not self.run.resumed:
            self._validate_the_start()
        self.console.start_bar(progress.step, last_step)
        stops = any(job.all_gather_json(self.stop.news))
        first_step = progress.step
        while progress.step < last_step and not stops:
            before = progress.step
            with (
                self.console.if_slow(*_FIRST_STEP) if before == first_step else nullcontext(),
                self.stop.in_a_step(),
            ):
                while self._may_start_a_step():
                    self._start_step(batches)
                stops = self._finish_step()
            if progress.step > before:
                self._stop_if_diverged()
                stops |= self._after_step()

    def _after_step(self) -> bool:
        """Validate, log and save, where each is due. Returns whether any rank then has to stop."""
        step = self.progress.step
        is_last = step == self.schedule.last_step
        summaries = self._validate() if self._validates_after(step) else {}
        if is_last and self.settings.whiten and not self.progress.is_whitened:
            summaries = self._whiten(summaries)
        is_logged = is_last or summaries or step % self.settings.log_interval_step == 0
        record = self._log(self._record(summaries)) if is_logged else None
        standing = self._judge(summaries)
        # Not while steps fail: saving a diverged run over and over would prune its good checkpoints.
        if is_last or standing.is_best or (self._save_is_due(step) and not self.progress.skipped_in_a_row):
            self._save(standing)
        if not record:
            return False
        self._call_on_log(record)
        # While steps are under way, the next one carries the news.
        return not self._started and any(job.all_gather_json(self.stop.has_failed))

    def _save_after(self, error: BaseException) -> None:
        # Saving takes every rank, and only a `UserError` is raised on all alike.
        is_shared = job.world_size() == 1 or isinstance(error, UserError)
        if not is_shared or isinstance(error, _Diverged) or self.stop.is_impatient:
            return
        while self._started:  # The weights already hold these steps.
            self._finish_step()
        if self.progress.step > self._tried_to_save:
            with suppress(UserError):
                path = self._save(Standing())
                self.console.say(f"saved {path} before stopping")

    def _batches(self) -> Iterator[Batch]:
        for batch in self.loader.batches(self.progress.epoch, self.progress.images_in_epoch, raw=True):
            self.validator.copy.check(batch)
            yield replace(batch, targets=self.targets(batch)) if self.targets else batch

    def _stage(self, batch: Batch) -> None:
        self._staged = batch
        self.program.batch.put(batch)

    def _take(self, batches: Iterator[Batch]) -> Batch:
        try:
            return self._staged if self.stop.lacks_data else next(batches)
        except (Exception, SystemExit) as error:
            # The staged batch is still good. Its step tells the other ranks, and then all save together.
            self.stop.fail(error)
            self.stop.lacks_data = True
            return self._staged

    def _may_start_a_step(self) -> bool:
        """The host stays a few steps ahead of a GPU, but not beyond a step whose weights it may need."""
        if not self._started:
            return True
        latest = self.progress.step + len(self._started)
        needs_weights = self._validates_after(latest) or self._save_is_due(latest)
        is_at_the_end = latest == self.schedule.last_step
        return len(self._started) <= self.program.lead and not needs_weights and not is_at_the_end

    def _start_step(self, batches: Iterator[Batch]) -> None:
        steps_done = self.progress.step + len(self._started)
        began = time.perf_counter()
        for part in range(self.settings.accumulate_steps):
            self.watchdog.beat(f"in step {steps_done + 1}")
            asking = time.perf_counter()
            batch = self._staged
            self._staged = self._take(batches)
            waited = time.perf_counter() - asking
            self.program.start(steps_done, part, self._staged, self.stop.news, waited)
        self._started.append((batch, time.perf_counter() - began))

    def _finish_step(self) -> bool:
        """Returns whether any rank has a reason to stop, so that all do at the same step.

        The step does not count if the data ended before its last batch.
        """
        progress = self.progress
        batch, starting = self._started.popleft()
        began = time.perf_counter()
        outcomes = [self.program.outcome() for _ in range(self.settings.accumulate_steps)]
        self._timing.seconds += starting + time.perf_counter() - began
        stops = outcomes[-1].news != GO_ON
        if stops:
            self._started.clear()  # The later steps have changed nothing.
        if any(outcome.news == NO_DATA for outcome in outcomes[:-1]):
            return True
        self._timing.waits += np.sum([outcome.waits for outcome in outcomes], axis=0)
        self._timing.steps += 1
        self._loss_scale = outcomes[-1].loss_scale
        progress.step += 1
        progress.epoch = batch.epoch
        progress.images_in_epoch = batch.next_position
        skipped = any(outcome.skipped for outcome in outcomes)
        if skipped:
            progress.skipped_steps += 1
            progress.skipped_in_a_row += 1
        else:
            progress.skipped_in_a_row = 0
        loss = sum(outcome.loss for outcome in outcomes) / len(outcomes)
        health = {
            key: sum(each.health[key] for each in outcomes) / len(outcomes) for key in outcomes[0].health
        }
        if math.isfinite(loss + sum(health.values())):
            progress.health_sums = {key: progress.health_sums.get(key, 0) + health[key] for key in health}
            progress.loss_sum += loss
            progress.loss_count += 1
        self.console.advance()
        return stops

    def _stop_if_diverged(self) -> None:
        count = self.progress.skipped_in_a_row
        step = self.progress.step
        if count >= self.settings.max_skipped_steps:
            kept = "nothing was saved"
            if self._saved_step:
                kept = f"the checkpoint of step {self._saved_step} is kept"
            raise _Diverged(
                f"stopped at step {step}: the loss or a gradient was not finite in {count} steps in a row, "
                f"from step {step - count + 1} (max_skipped_steps). They changed no weight, and {kept}. "
                "Try a lower lr, a longer warmup_num or backbone_grad_clip"
            )

    def _validates_after(self, step: int) -> bool:
        is_due = step == self.schedule.last_step or step % self.settings.validation_interval_step == 0
        return is_due and self.settings.do_validation_while_train

    def _validate_the_start(self) -> None:
        """Pretrained weights are saved with their scores, so that `best` is never worse than they are."""
        settings = self.settings
        is_pretrained = bool(self.run.pretrained)
        is_wanted = is_pretrained if settings.validate_first is None else settings.validate_first
        summaries = self._validate() if self.validator.targets and (is_wanted or settings.best_metric) else {}
        if settings.best_metric:
            ranking.require_metric(settings.best_metric, summaries)
        if is_wanted and summaries:
            record = self._log({"step": 0, "epoch": 0, "loss": None, "validation": summaries})
            if is_pretrained:
                self._save(self._judge(summaries))
            self._call_on_log(record)

    def _validate(self) -> Summaries:
        step = self.progress.step
        self.watchdog.beat(f"validating step {step}")
        with self.program.tables.reading():
            summaries = self.validator.evaluate(step)
            is_projected = step in (0, self.schedule.last_step) or time.monotonic() > self._next_projection
            if is_projected and (summaries or (self.validator.copy.works and not self.validator.targets)):
                self._next_projection = time.monotonic() + _SECONDS_BETWEEN_PROJECTIONS
                self.journal.project(step, self.validator.projection)
        return summaries

    def _whiten(self, before: Summaries) -> Summaries:
        """Whiten, unless that lowers the score. Returns the scores of the weights that are kept."""
        after: Summaries = {}

        def is_no_worse() -> bool:
            if before:
                self.console.say("with whitening:")
                with self.program.tables.reading():
                    after.update(self.validator.evaluate(self.progress.step))
            old = ranking.deciding_scores(before, self.settings.best_metric)
            new = ranking.deciding_scores(after, self.settings.best_metric)
            return sum(new.values()) >= sum(old.values())

        self.watchdog.beat("whitening the embeddings")
        with self.stop.in_a_step():
            self.progress.is_whitened = whiten(self.run, self.program, self.validator.copy, is_no_worse)
        if self.progress.is_whitened:
            self.console.say("the embeddings are whitened")
            return after
        reason = "it lowers the score" if after else "no class shows how its images differ"
        self.console.say(f"the embeddings are not whitened, because {reason}")
        return before

    def _judge(self, summaries: Summaries) -> Standing:
        if not summaries or len(summaries) < len(self.validator.targets):
            return Standing()
        output = self.settings.output_folder

        def judge() -> dict[str, object]:
            _, so_far = folder.best(output) or (None, None)
            return asdict(
                ranking.judge(summaries, self.settings.best_metric, so_far, self.progress.step == 0)
            )

        return Standing(**on_first_rank(judge, f"read {output}"))

    def _record(self, summaries: Summaries) -> Record:
        progress = self.progress
        timing = self._timing
        # The others wait for the rank whose data comes last, which would pass for step time.
        waiting = float(np.max(timing.waits))
        elapsed = timing.seconds
        record: Record = {
            "step": progress.step,
            "epoch": round(progress.epoch + progress.images_in_epoch / len(self.run.dataset), 4),
            "loss": progress.loss_sum / progress.loss_count if progress.loss_count else None,
            **{key: total / progress.loss_count for key, total in progress.health_sums.items()},
            "lr": self.schedule.rate(progress.step - 1),
            "loss_scale": self._loss_scale,
            "skipped_steps": progress.skipped_steps,
            "images_per_second": round(timing.steps * self.schedule.images_per_step / elapsed, 1),
            "step_seconds": round(max(0.0, elapsed - waiting) / timing.steps, 6),
            "data_wait_seconds": round(waiting / timing.steps, 6),
        }
        if summaries:
            record["validation"] = summaries
        progress.loss_sum = 0.0
        progress.loss_count = 0
        progress.health_sums = {}
        self._timing = _Timing()
        return record

    def _log(self, record: Record) -> Record:
        try:
            self.journal.add(record)
        except UserError as error:
            self.stop.fail(error)
        for warning in self._watch.warnings(record):
            self.console.warn(warning)
        return record

    def _call_on_log(self, record: Record) -> None:
        on_log = self.settings.function("on_log")
        if on_log is None or job.rank() > 0 or (self.stop.has_failed and not self.stop.lacks_data):
            return
        try:
            with own_code.running(lambda: f"on_log {own_code.name_of(on_log)}"):
                on_log(copy.deepcopy(record))
        except UserError as error:
            self.stop.fail(StoppedByCaller(str(error), error.__cause__ or error))
        except BaseException as error:
            if self.stop.is_impatient:
                raise
            self.stop.fail(StoppedByCaller(f"on_log raised {error!r}", error))

    def _save_is_due(self, step: int) -> bool:
        interval = self.settings.save_interval_step
        return bool(interval) and step // interval > self._saved_step // interval

    def _save(self, standing: Standing) -> Path:
        run = self.run
        program = self.program
        settings = self.settings
        self.watchdog.beat(f"saving step {self.progress.step}")
        self._tried_to_save = self.progress.step
        self.journal.sync()
        description = Description(
            architecture=run.architecture,
            preprocessing=StandardInput.of(run.preprocessing),
            progress=self.progress,
            num_classes=run.dataset.num_classes,
            data_fingerprint=self._fingerprint,
            data_marks=self._marks,
            began_in=run.resumed.manifest.began_in if run.resumed else FORMAT_VERSION,
            network_obstacle=self.validator.copy.obstacle,
            teacher=self._teacher_record(),
            settings=recorded(settings),
            **asdict(standing),
        )
        backbone, state = program.saved_tensors() if job.rank() == 0 else ({}, {})
        self._last_saved = save_checkpoint(
            settings.output_folder,
            description,
            backbone,
            state=state,
            class_names=run.dataset.class_names,
            network=self.validator.copy.network,
            lineage=run.data.lineage,
            store=program.head.store,
            keep_last=None if self.progress.skipped_in_a_row else settings.max_num_last_checkpoint,
            heartbeat=self.watchdog.beat,
        )
        self._saved_step = self.progress.step
        return self._last_saved

    def _teacher_record(self) -> TeacherRecord | None:
        teacher = self.run.teacher
        if not teacher or job.rank() > 0:
            return None
        is_learnt = False
        with suppress(UserError), self.program.tables.reading():
            is_learnt = teacher.is_learnt_by(self.validator.copy, self.validator.options, self.run.dataset)
        return teacher.record.model_copy(update={"shares_space": is_learnt})
