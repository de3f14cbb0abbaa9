"""A small model trained as `plsc.minimize` trains it, on any number of ranks, beside float64 NumPy."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from plsc import device, precision, scope
from plsc.distributed import job, joining
from plsc.head.classifier import LargeScaleClassifier
from plsc.kernels.head import reference
from plsc.settings.groups import MARGINS
from plsc.step.building import build_step
from plsc.step.request import Request

# The relative error allowed between float32 and float64, in the loss and in each parameter's movement.
TOLERANCE = 2e-4
_INPUTS = 7
_LEAST_BATCH = 12
_ADAM_EPSILON = 1e-3
_ADAGRAD_START = 0.01

Rule = reference.Momentum | reference.AdamW | reference.Adagrad


class _Wavy(paddle.optimizer.lr.LRScheduler):
    def get_lr(self) -> float:
        return self.base_lr * min(1, (self.last_epoch + 1) / 3) * (1 + 0.5 * math.sin(self.last_epoch / 7))


@dataclass
class Scenario:
    """`tanh(linear(x))` under a head. It leaves the caller's programs, scope and random state alone."""

    head: dict[str, Any] = field(default_factory=dict)  # arguments of LargeScaleClassifier
    minimize: dict[str, Any] = field(default_factory=dict)
    optimizer: str = "momentum"
    steps: int = 4
    lr: float = 0.01
    decay: float = 0.05
    poisoned: tuple[int, ...] = ()  # runs in which the last rank's input is infinite
    extra_loss: bool = False
    weighted: bool = False
    dynamic_batch: bool = False
    highest_label: int | None = None
    amp_dtype: str | None = None
    tolerance: float = TOLERANCE

    def build(self) -> "Scenario":
        joining.init()
        ranks = job.world_size()
        uneven = max(101, 25 * ranks + 1)
        self.options = {
            "num_classes": uneven,
            "embedding_size": 10,
            "sample_ratio": 0.3,
            "seed": 5,
            **self.head,
        }
        self._own_batch = math.ceil(_LEAST_BATCH / ranks)
        batch = -1 if self.dynamic_batch else self._own_batch
        self.main = paddle.static.Program()
        self.startup = paddle.static.Program()
        with paddle.static.program_guard(self.main, self.startup), paddle.utils.unique_name.guard():
            x = paddle.static.data("x", [batch, _INPUTS])
            y = paddle.static.data("y", [batch], "int64")
            features = self._features(x)
            self.classifier = LargeScaleClassifier(**self.options)
            self.loss = self.classifier(features, y, x[:, 0].abs() if self.weighted else None)
            total = 0.5 * self.loss + (features * features).mean() if self.extra_loss else self.loss
            self.schedule = _Wavy(self.lr)
            self.step = build_step(self._optimizer(), total, Request(**self.minimize))
        return self

    def errors(self) -> list[float]:
        """Train both, and return the largest errors: of the loss, and of each parameter's movement."""
        self.build()
        with paddle.static.scope_guard(paddle.static.Scope()):
            executor = paddle.static.Executor(device.current().place)
            executor.run(self.startup)
            self.start = self._state()
            self.expected = [array.astype(float) for array in self.start]
            loss_error = self._train(executor)
            self.actual = self._state()
        return [loss_error, *self._movement_errors(self.expected)]

    def differences_from(self, other: "Scenario") -> list[float]:
        """The same errors, but against `other`. Both must have trained."""
        if len(self.losses) != len(other.losses):
            return [math.inf]
        pairs = zip(self.losses, other.losses, strict=True)
        return [*(abs(own - its) / max(its, 1) for own, its in pairs), *self._movement_errors(other.actual)]

    def _movement_errors(self, expected: list[np.ndarray]) -> list[float]:
        triples = zip(self.actual, expected, self.start, strict=True)
        return [float(abs(a - e).max() / abs(e - s).max()) for a, e, s in triples]

    def _features(self, x: Any) -> Any:
        size = self.options["embedding_size"]
        # The ranks start apart until the broadcast.
        weights = np.random.default_rng(job.rank()).uniform(-0.6, 0.6, (_INPUTS, size)).astype("float32")
        self.linear = paddle.nn.Linear(_INPUTS, size, paddle.nn.initializer.Assign(weights))
        if self.amp_dtype is None:
            return paddle.tanh(self.linear(x))
        # A CPU has no tanh in either half type.
        linear = precision.autocast(self.linear, x, self.amp_dtype)
        return paddle.tanh(linear.astype("float32")).astype(self.amp_dtype)

    def _optimizer(self) -> Any:
        if self.optimizer == "adamw":
            return paddle.optimizer.AdamW(self.schedule, epsilon=_ADAM_EPSILON, weight_decay=self.decay)
        if self.optimizer == "adam":
            return paddle.optimizer.Adam(
                self.schedule, epsilon=_ADAM_EPSILON, weight_decay=self.decay or None
            )
        if self.optimizer == "adagrad":
            return paddle.optimizer.Adagrad(
                self.schedule, _ADAM_EPSILON, initial_accumulator_value=_ADAGRAD_START
            )
        if self.optimizer == "sgd":
            return paddle.optimizer.SGD(self.schedule, weight_decay=self.decay)
        nesterov = self.optimizer == "nesterov"
        return paddle.optimizer.Momentum(self.schedule, 0.9, use_nesterov=nesterov, weight_decay=self.decay)

    def _state(self) -> list[np.ndarray]:
        """Weights, bias and all ranks' centres."""
        store = self.classifier.store
        centers = store.current(store.classes.start, store.classes.stop)["centers"]
        if self.options.get("model_parallel", True):
            centers = np.concatenate(job.all_gather_array(centers))
        return [scope.read(self.linear.weight.name), scope.read(self.linear.bias.name), centers]

    def _train(self, executor: Any) -> float:
        """The loss's largest error; infinity if a step was wrongly skipped, or wrongly taken."""
        options = self.options
        head = self._reference_head()
        classes = options["num_classes"]
        shards = job.world_size() if options.get("model_parallel", True) else 1
        rules = [self._rule(None), self._rule(None), self._rule(options.get("center_momentum"))]
        runs = self.minimize.get("accumulate_steps", 1)
        random = np.random.default_rng(0)
        own = np.s_[self._own_batch * job.rank() : self._own_batch * (job.rank() + 1)]
        prototypes = random.normal(size=(classes, _INPUTS))
        fetches = [self.loss, self.step.skipped, self.step.loss_scale]
        errors = [0.0]
        self.scales: list[float] = []
        self.losses: list[float] = []  # of the runs that were not skipped

        for step in range(self.steps):
            gradients = []
            samples = []
            skip = False
            for run in range(step * runs, (step + 1) * runs):
                y = random.integers(self.highest_label or classes, size=self._own_batch * job.world_size())
                x = (prototypes[y] + 0.3 * random.normal(size=(len(y), _INPUTS))).astype("float32")
                ignored = options.get("ignore_index")
                if ignored is not None:
                    y[run % 3 :: 3] = ignored
                if run in self.poisoned:
                    x[-1] = np.inf
                    skip = True
                loss, skipped, scale = executor.run(self.main, {"x": x[own], "y": y[own]}, fetches)
                self.scales.append(scale.item())
                if not skipped.item():
                    self.losses.append(loss.item())
                if skipped.item() != skip:
                    errors.append(math.inf)
                if not skip:
                    known = y[y != ignored]
                    ratio = options["sample_ratio"]
                    samples.append(reference.sample(known, classes, ratio, options["seed"], run, shards))
                    added = reference.corrections(known, samples[-1], classes, shards)
                    if not options.get("sampling_correction", options.get("loss") == "Softmax"):
                        added = np.zeros_like(added)
                    true_loss, true_gradients = self._reference_run(head, x, y, samples[-1], added)
                    errors.append(abs(loss.item() - true_loss) / max(true_loss, 1))
                    gradients.append(true_gradients)
            if not skip:
                means = [np.mean(of_runs, axis=0) for of_runs in zip(*gradients, strict=True)]
                self._reference_update(means, rules, np.unique(np.concatenate(samples)))
            self.schedule.step()
        return float(np.max(errors))

    def _reference_head(self) -> reference.Head:
        name = self.options.get("loss", "ArcFace")
        keys = ("margin1", "margin2", "margin3", "scale")
        m1, m2, m3, scale = (
            self.options.get(key, usual) for key, usual in zip(keys, MARGINS[name], strict=True)
        )
        threshold = self.options.get("interclass_filtering_threshold", 0)
        return reference.Head(m1, m2, m3, scale, name != "Softmax", threshold, name == "AdaFace")

    def _rule(self, mu: float | None) -> Rule:
        if self.optimizer == "adamw":
            return reference.AdamW(self.decay, _ADAM_EPSILON)
        if self.optimizer == "adam":
            return reference.AdamW(self.minimize.get("decoupled_decay", 0), _ADAM_EPSILON, l2=self.decay)
        if self.optimizer == "adagrad":
            return reference.Adagrad(_ADAM_EPSILON, _ADAGRAD_START, self.minimize.get("decoupled_decay", 0))
        if self.optimizer == "sgd":
            mu = 0
        elif mu is None:
            mu = 0.9
        return reference.Momentum(
            mu, self.decay, self.optimizer == "nesterov", self.minimize.get("decoupled_decay", 0)
        )

    def _reference_run(
        self, head: reference.Head, x: np.ndarray, y: np.ndarray, sample: np.ndarray, added: np.ndarray
    ) -> tuple[float, list[np.ndarray]]:
        weights, bias, centers = self.expected
        features = np.tanh(x @ weights + bias)
        example_weights = abs(x[:, 0]).astype(float) if self.weighted else 1
        counts = np.where(y == self.options.get("ignore_index"), 0, example_weights)
        for_bias = np.eye(1, centers.shape[2] - features.shape[1]).repeat(len(x), 0) / head.scale
        loss, by_features, by_centers = head(
            np.hstack([features, for_bias]), y, centers, sample, added, counts
        )
        by_features = by_features[:, : features.shape[1]]
        if self.extra_loss:
            by_features = 0.5 * by_features + 2 * features / features.size
            by_centers = 0.5 * by_centers
        by_linear = by_features * (1 - features**2)
        return loss, [x.T @ by_linear, by_linear.sum(0), by_centers]

    def _reference_update(self, gradients: list[np.ndarray], rules: list[Rule], sample: np.ndarray) -> None:
        for setting, clipped in (("backbone_grad_clip", gradients[:2]), ("grad_norm_clip", gradients)):
            limit = self.minimize.get(setting, 0)
            if not limit:
                continue
            norm = np.sqrt(sum((each**2).sum() for each in clipped))
            for gradient in clipped:
                gradient *= limit / max(norm, limit)
        lr = self.schedule()
        rules[0].step(self.expected[0], gradients[0], lr)
        rules[1].step(self.expected[1], gradients[1], lr)
        rows = sample if self.options.get("center_update") == "sampled" else np.s_[:]
        rules[2].step(self.expected[2], gradients[2], lr * self.options.get("center_lr_scale", 1), rows)
