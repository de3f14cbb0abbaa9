"""The training program: backbone, head and optimizer, built from the settings."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import paddle

import passes
from passes import ir, optimizers
from passes.ir import Program, Value, host_tensor
from passes.lazy.table import LazyTable
from passes.matching.table import dropped_variables
from plsc import device, precision, scope
from plsc.backbones import Architecture, arcface_torch
from plsc.backbones.freezing import freeze
from plsc.backbones.network import Network
from plsc.data import Batch
from plsc.distributed import job
from plsc.errors import UserError
from plsc.head.classifier import LargeScaleClassifier
from plsc.head.options import HeadOptions
from plsc.preprocessing import Preprocessing
from plsc.process import using_paddle
from plsc.settings import Settings
from plsc.settings.groups import TEACHER_WEIGHT, DeviceSettings, OptimizerSettings
from plsc.step import gradients, update
from plsc.step.backbone_memory import BackboneMemory
from plsc.step.building import build_step, plan_step
from plsc.step.feeding import StagedBatch, fed
from plsc.step.loss_scaling import LossScaling
from plsc.step.mailbox import Mailbox
from plsc.step.own_tables import Arrays, OwnTables
from plsc.step.plan import Plan
from plsc.step.request import Request
from plsc.training.loss_terms import Distillation, ExtraLoss
from plsc.training.schedule import Schedule
from plsc.training.stopping import GO_ON, NO_DATA, STOP
from plsc.training.teacher import Teacher
from plsc.trials import record

# One step hides the host's work between two steps, and a second hides a slow batch or a log line.
_LEAD = 2


@dataclass(frozen=True)
class Outcome:
    loss: float
    skipped: bool
    loss_scale: float
    health: dict[str, float]
    news: int  # the gravest of any rank
    waits: list[float]  # the seconds that each rank waited for the batch that it staged


class _Rate(paddle.optimizer.lr.LRScheduler):
    def __init__(self, schedule: Schedule, scale: float) -> None:
        self._schedule = schedule
        self._scale = scale
        super().__init__(schedule.base_rate)

    def get_lr(self) -> float:
        return float(self._schedule.rate(self.last_epoch) * self._scale)


class _Forward:
    """The forward pass, in the current program, and what is asked of its step."""

    def __init__(self, settings: Settings, num_classes: int, teacher: Teacher | None, rate: Any) -> None:
        layout = layout_of(settings)
        takes = Preprocessing.of(settings)
        self.backbone = Network(Architecture.of(settings), settings.dropout, layout)
        freeze(self.backbone, settings)
        self.other_variables = arcface_torch.prepare(self.backbone, settings)
        self.head = _head(settings, num_classes)
        target_size = teacher.model.embedding_size if teacher and not teacher.runs_in_the_step else 0
        self.batch = StagedBatch(
            settings.batch_size, teacher.loaded(takes) if teacher else takes, target_size
        )
        self.distillation = Distillation(teacher, self.batch, layout, settings.amp_dtype) if teacher else None
        features = precision.embed(
            self.backbone,
            self.batch.images_for(takes),
            enabled=settings.fp16,
            dtype=settings.amp_dtype,
            white_list=settings.custom_white_list,
            black_list=settings.custom_black_list,
        )
        self.optimizer = _optimizer(settings, rate, self.backbone.tensors().values())
        self.memory = BackboneMemory.of(
            paddle.static.default_main_program(), update.describe(self.optimizer, [], False, 1).optimizer
        )
        self.memory.require(min(job.all_gather_json(device.current().free_bytes())))
        self.startup_feed = dict(self.backbone.startup_feed)
        self.loss, self.health = self._losses(settings, num_classes, features)
        # The host tells all ranks whether to halt, whether it stops, whether it lacks data,
        # and how long each rank has waited for data.
        news = fed("news", [3 + job.world_size()], paddle.float32)
        self.request = _request(settings, paddle.concat([news, paddle.stack(list(self.health.values()))]))

    def _losses(
        self, settings: Settings, num_classes: int, features: Value
    ) -> tuple[Value, dict[str, Value]]:
        loss = self.head(features, self.batch.labels)
        function = settings.function("extra_loss")
        extra = None if function is None else ExtraLoss(function, features, self.batch.labels, num_classes)
        self.batch.receive_next()
        health = self.head.health(min(settings.images_per_class or 1, settings.batch_size))
        if num_classes == 1:
            health = {"embedding_norm": health["embedding_norm"]}
        if extra:
            loss = loss + extra.value
            health["extra_loss"] = extra.value.detach()
            self.other_variables += extra.variables
            self.startup_feed |= extra.startup_feed
        if self.distillation:
            cosine = self.distillation.cosine(features)
            loss = loss + (settings.teacher_weight or TEACHER_WEIGHT) * (1 - cosine)
            health["teacher_cosine"] = cosine.detach()
            self.other_variables += self.distillation.variables
        if extra or self.distillation:
            health["loss"] = loss.detach().reshape([])
        return loss, health


def plan(settings: Settings, num_classes: int, teacher: Teacher | None) -> tuple[Plan, BackboneMemory]:
    """The plan that `TrainingProgram` would have. No kernel is built, and no variable takes memory."""
    with _building(settings.seed):
        forward = _Forward(settings, num_classes, teacher, 0.0)
        return plan_step(forward.optimizer, forward.loss, forward.request, builds=False), forward.memory


class TrainingProgram:
    """Builds the program, and starts its variables in the current scope."""

    def __init__(
        self, settings: Settings, num_classes: int, schedule: Schedule, teacher: Teacher | None = None
    ) -> None:
        self._seed = settings.seed
        self._parts = settings.accumulate_steps
        self._rate = _Rate(schedule, settings.backbone_lr_scale)
        self._fetched: deque[np.ndarray] = deque()
        with _building(settings.seed) as (self._program, startup):
            forward = _Forward(settings, num_classes, teacher, self._rate)
            tensors = forward.backbone.tensors()
            has_tables = any(not each.stop_gradient and gradients.is_table(each) for each in tensors.values())
            step = build_step(forward.optimizer, forward.loss, forward.request, record.failure)
            self.plan = step.plan
            self.reports = list(step.reports)
            if has_tables:
                self.reports += passes.optimize_tables(self._program, startup)
            told = step.loss, step.skipped, step.loss_scale, step.tallies
            self._told = paddle.concat([_flat_floats(value) for value in told])
            # How many steps may be started before an earlier one's outcome is read.
            self.lead = _LEAD if step.plan and step.plan.has_native_update else 0
            self._mailbox = Mailbox(self._told, (self.lead + 1) * self._parts) if self.lead else None

            self.head = forward.head
            self.batch = forward.batch
            self.constants = forward.backbone.constants()
            self.backbone_variables = {key: value.name for key, value in tensors.items()}
            state = {*step.state_names, *forward.other_variables} - dropped_variables(self._program).keys()
            self.state_variables = {name: name for name in sorted(state)}
            self.tables = OwnTables(
                [each for each in LazyTable.all_in(self._program) if each != self.head.store.lazy]
            )
            self._health = list(forward.health)
            self._statistics = [value.name for value in tensors.values() if value.stop_gradient]

            self._executor = paddle.static.Executor(device.current().place)
            self._executor.run(startup, forward.startup_feed, scope=scope.current())
            if settings.follow_arcface_torch:
                arcface_torch.draw_weights(forward.backbone, settings.seed)
            if forward.distillation:
                forward.distillation.load()

    def start(
        self, steps_done: int, part: int, following: Batch, news: int = GO_ON, waited: float = 0.0
    ) -> None:
        """Queue the training on the staged batch, the `part`-th of the next step, and stage `following`.

        All ranks learn this rank's `news` with this run's outcome. If it is a stop, runs that are started
        before then change nothing, once the step has ended or there is no more data.
        """
        self._rate.step(steps_done)
        halts = news == NO_DATA or (news == STOP and part == self._parts - 1)
        waits = [waited if rank == job.rank() else 0 for rank in range(job.world_size())]
        told = np.array([halts, news == STOP, news == NO_DATA, *waits], np.float32)
        feed = {**self.batch.feed(following), "news": host_tensor(told)}
        # Dropout then depends on the step alone, and a resumed run needs no generator state.
        entropy = np.random.SeedSequence([self._seed, steps_done, part, job.rank()])
        with using_paddle():
            device.current().prepare_thread()
            paddle.seed(int(entropy.generate_state(1)[0]))
            fetches = [] if self._mailbox else [self._told]
            self._fetched += self._executor.run(self._program, feed, fetches, scope=scope.current())

    def outcome(self) -> Outcome:
        """The outcome of the oldest run whose outcome has not been read."""
        told = (self._mailbox.collect() if self._mailbox else self._fetched.popleft()).tolist()
        loss, skipped, loss_scale, _, stops, lack_data, *tallies = told
        waits, sums = np.split(tallies, [job.world_size()])
        means = sums.astype(np.float32) / job.world_size()
        health = dict(zip(self._health, means.tolist(), strict=True))
        mean_loss = health.pop("loss", loss)  # Further terms differ from rank to rank.
        if lack_data:
            news = NO_DATA
        elif stops:
            news = STOP
        else:
            news = GO_ON
        return Outcome(mean_loss, bool(skipped), loss_scale, health, news, waits.tolist())

    def run(self, steps_done: int, part: int, following: Batch) -> Outcome:
        """Start a run, and wait for it."""
        self.start(steps_done, part, following)
        return self.outcome()

    @using_paddle()
    def saved_tensors(self) -> tuple[Arrays, Arrays]:
        """The backbone's tensors and the state's tensors, by their keys in a checkpoint."""
        with self.tables.reading() as lagging:
            backbone = {key: scope.read(name) for key, name in self.backbone_variables.items()}
            state = {key: scope.read(name) for key, name in self.state_variables.items()}
        return backbone, state | lagging

    @using_paddle()
    def saved_outlines(self) -> tuple[Arrays, Arrays]:
        """The shapes and types of `saved_tensors`, without copying the tensors to the host."""
        backbone = {key: scope.outline(name) for key, name in self.backbone_variables.items()}
        state = {key: scope.outline(name) for key, name in self.state_variables.items()}
        return backbone, state | self.tables.outlines()

    def share_statistics(self) -> None:
        """Give every rank the batch-norm statistics of rank 0, which are those that a checkpoint holds."""
        if job.world_size() > 1:
            for name in self._statistics:
                scope.write(name, job.all_gather_array(scope.read(name)[None])[0][0])

    def close(self) -> None:
        ir.forget_programs(self._executor)


@contextmanager
def _building(seed: int) -> Iterator[tuple[Program, Program]]:
    with using_paddle(), ir.short_call_stacks(), paddle.static.scope_guard(scope.current()):
        program = paddle.static.Program()
        startup = paddle.static.Program()
        paddle.seed(seed)
        with paddle.static.program_guard(program, startup), ir.fresh_names():
            yield program, startup


def _flat_floats(value: Any) -> Any:
    return ir.cast(value if value.ndim == 1 else value.reshape([1]), paddle.float32)


def layout_of(settings: DeviceSettings) -> str:
    layouts = device.current().layouts
    return settings.data_format if settings.data_format in layouts else layouts[0]


def _head(settings: Settings, num_classes: int) -> LargeScaleClassifier:
    arguments = {
        name: getattr(settings, name) for name in HeadOptions.model_fields.keys() & Settings.model_fields
    }
    arguments["num_classes"] = num_classes
    arguments["center_lr_scale"] = settings.center_lr_scale / settings.backbone_lr_scale
    return LargeScaleClassifier(**arguments)


def _decays_beside_the_optimizer(settings: OptimizerSettings) -> bool:
    return settings.optimizer == "sgdw" or not optimizers.by_name()[settings.optimizer].takes_decay


def _optimizer(settings: OptimizerSettings, rate: Any, backbone: Iterable[Any]) -> Any:
    kind = optimizers.by_name()["momentum" if settings.optimizer == "sgdw" else settings.optimizer]
    decay = None if _decays_beside_the_optimizer(settings) else settings.weight_decay
    optimizer = kind.create(rate, decay, settings)
    if not settings.decay_norms_and_biases:
        if settings.optimizer != "adamw":
            raise UserError(f"decay_norms_and_biases can be False only with adamw, not {settings.optimizer}")
        vectors = {each.name for each in backbone if sum(size > 1 for size in each.shape) < 2}
        optimizer._apply_decay_param_fun = lambda name: name not in vectors
    return optimizer


def _request(settings: Settings, tally: Value) -> Request:
    scaling = {field.name: getattr(settings, field.name) for field in fields(LossScaling)}
    return Request(
        loss_scaling=LossScaling(**scaling) if settings.fp16 else None,
        grad_norm_clip=settings.grad_norm_clip,
        backbone_grad_clip=settings.backbone_grad_clip,
        tally=tally,
        accumulate_steps=settings.accumulate_steps,
        decoupled_decay=settings.weight_decay if _decays_beside_the_optimizer(settings) else 0.0,
        fetchable=[],
        halt_at=0,
    )
