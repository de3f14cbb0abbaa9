"""A small model trained through the public API, on however many ranks there are, beside float64 NumPy."""

from dataclasses import dataclass, field

import numpy as np

import plsc
from plsc import reference, scope
from plsc.distributed import job
from plsc.head.options import MARGINS

import paddle  # isort: skip

GLOBAL_BATCH, INPUTS = 12, 7
# Of the loss, and of how far each parameter has moved: float32 against float64.
TOLERANCE = 2e-4


def mix(key, n):
    """SplitMix64 in Python's own integers."""
    z = (key + (n + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def expected_sample(labels, num_classes, ratio, seed, step, shards):
    """All shards' classes of one step, from the documented rule."""
    sample, start = [], 0
    for rank in range(shards):
        count = num_classes // shards + (rank < num_classes % shards)
        chosen = sorted({label - start for label in labels.tolist() if start <= label < start + count})
        key, side = mix(mix(mix(seed, 1), rank), step), int(np.ceil(count**0.5))
        for position in range(side * side):
            if len(chosen) >= int(ratio * count + 1e-9):
                break
            high, low = divmod(position, side)
            for turn in range(8):
                high, low = low, (high + ((mix(key, turn * side + low) >> 32) * side >> 32)) % side
            if high * side + low < count and high * side + low not in chosen:
                chosen.append(high * side + low)
        sample += [start + row for row in chosen]
        start += count
    return np.array(sample)


class Wavy(paddle.optimizer.lr.LRScheduler):
    def get_lr(self):
        return self.base_lr * min(1, (self.last_epoch + 1) / 3) * (1 + 0.5 * np.sin(self.last_epoch / 7))


@dataclass
class AdamW:
    decay: float
    steps: int = 0
    moments: np.ndarray = None

    def step(self, weights, gradient, lr, rows=np.s_[:]):
        self.steps += 1
        self.moments = np.zeros((2, *weights.shape)) if self.moments is None else self.moments
        first, second = self.moments
        first[rows] = 0.9 * first[rows] + 0.1 * gradient[rows]
        second[rows] = 0.999 * second[rows] + 0.001 * gradient[rows] ** 2
        spread = np.sqrt(second[rows] / (1 - 0.999**self.steps)) + 1e-3
        weights[rows] = (
            weights[rows] * (1 - lr * self.decay) - lr * first[rows] / (1 - 0.9**self.steps) / spread
        )


@dataclass
class Scenario:
    head: dict = field(default_factory=dict)
    minimize: dict = field(default_factory=dict)
    optimizer: str = "momentum"
    steps: int = 4
    lr: float = 0.01
    decay: float = 0.05
    poisoned: tuple = ()  # runs in which the last rank's input is infinite
    extra_loss: bool = False
    dynamic_batch: bool = False
    highest_label: int = None

    def build(self):
        plsc.init()
        self.options = {"num_classes": 101, "embedding_size": 10, "sample_ratio": 0.3, "seed": 5, **self.head}
        batch = -1 if self.dynamic_batch else GLOBAL_BATCH // job.world_size()
        self.main, self.startup = paddle.static.Program(), paddle.static.Program()
        with paddle.static.program_guard(self.main, self.startup), paddle.utils.unique_name.guard():
            paddle.seed(job.rank())  # the ranks start apart until the broadcast
            x, y = paddle.static.data("x", [batch, INPUTS]), paddle.static.data("y", [batch], "int64")
            self.linear = paddle.nn.Linear(INPUTS, self.options["embedding_size"])
            features = paddle.tanh(self.linear(x))
            self.classifier = plsc.LargeScaleClassifier(**self.options)
            self.loss = self.classifier(features, y)
            total = 0.5 * self.loss + (features * features).mean() if self.extra_loss else self.loss
            self.schedule = Wavy(self.lr)
            self.step = plsc.minimize(self._optimizer(), total, **self.minimize)
        return self

    def _optimizer(self):
        if self.optimizer == "adamw":
            return paddle.optimizer.AdamW(self.schedule, epsilon=1e-3, weight_decay=self.decay)
        if self.optimizer == "sgd":
            return paddle.optimizer.SGD(self.schedule, weight_decay=self.decay)
        nesterov = self.optimizer == "nesterov"
        return paddle.optimizer.Momentum(self.schedule, 0.9, use_nesterov=nesterov, weight_decay=self.decay)

    def _rule(self, mu=None):
        if self.optimizer == "adamw":
            return AdamW(self.decay)
        mu = 0 if self.optimizer == "sgd" else 0.9 if mu is None else mu
        return reference.Momentum(
            mu, self.decay, self.optimizer == "nesterov", self.minimize.get("decoupled_decay", 0)
        )

    def state(self):
        """Weights, bias and all ranks' centres."""
        store = self.classifier.store
        centers = store.current(store.classes.start, store.classes.stop)["centers"]
        if self.options.get("model_parallel", True):
            centers = np.concatenate(job.all_gather_array(centers))
        return [scope.read(self.linear.weight.name), scope.read(self.linear.bias.name), centers]

    def errors(self):
        """Train both, and return the largest errors: of the loss, and of each parameter's movement."""
        self.build()
        with paddle.static.scope_guard(paddle.static.Scope()):
            return self._train()

    def _train(self):
        options, executor = self.options, paddle.static.Executor(job.place())
        executor.run(self.startup)
        start = self.state()
        expected = [array.astype(float) for array in start]
        name = options.get("loss", "ArcFace")
        given = [options.get(key) for key in ("margin1", "margin2", "margin3", "scale")]
        margins = [
            default if value is None else value for value, default in zip(given, MARGINS[name], strict=True)
        ]
        threshold = options.get("interclass_filtering_threshold", 0)
        head = reference.Head(*margins, name != "Softmax", threshold, name == "AdaFace")
        rules = [self._rule(), self._rule(), self._rule(options.get("center_momentum"))]
        shards = job.world_size() if options.get("model_parallel", True) else 1
        runs, random = self.minimize.get("accumulate_steps", 1), np.random.default_rng(0)
        own = np.array_split(np.arange(GLOBAL_BATCH), job.world_size())[job.rank()]
        prototypes = random.normal(size=(options["num_classes"], INPUTS))
        loss_error, self.scales = 0, []

        for step in range(self.steps):
            totals, samples, skip = [0, 0, 0], [], False
            for run in range(step * runs, (step + 1) * runs):
                y = random.integers(self.highest_label or options["num_classes"], size=GLOBAL_BATCH)
                x = (prototypes[y] + 0.3 * random.normal(size=(GLOBAL_BATCH, INPUTS))).astype("float32")
                if run in self.poisoned:
                    x[-1], skip = np.inf, True
                fetched = [self.loss, self.step.skipped, self.step.loss_scale]
                loss, skipped, scale = executor.run(self.main, {"x": x[own], "y": y[own]}, fetched)
                assert skipped.item() == skip, run
                self.scales.append(scale.item())
                if skip:
                    continue
                samples.append(
                    expected_sample(
                        y, options["num_classes"], options["sample_ratio"], options["seed"], run, shards
                    )
                )
                features = np.tanh(x @ expected[0] + expected[1])
                true_loss, by_features, by_centers = head(features, y, expected[2], samples[-1])
                loss_error = np.maximum(loss_error, abs(loss - true_loss) / max(true_loss, 1))
                if self.extra_loss:
                    by_features, by_centers = (
                        0.5 * by_features + 2 * features / features.size,
                        0.5 * by_centers,
                    )
                by_linear = by_features * (1 - features**2)
                gradients = x.T @ by_linear, by_linear.sum(0), by_centers
                totals = [total + gradient / runs for total, gradient in zip(totals, gradients, strict=True)]
            if not skip:
                self._update(expected, totals, rules, np.unique(np.concatenate(samples)))
            self.schedule.step()

        self.start, self.expected, self.actual = start, expected, self.state()
        triples = zip(self.actual, expected, start, strict=True)
        return [float(loss_error), *(float(abs(a - e).max() / abs(e - s).max()) for a, e, s in triples)]

    def _update(self, parameters, gradients, rules, sample):
        limit = self.minimize.get("grad_norm_clip")
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients))
        factor = limit / max(norm, limit) if limit else 1
        lr = self.schedule()
        rules[0].step(parameters[0], gradients[0] * factor, lr)
        rules[1].step(parameters[1], gradients[1] * factor, lr)
        rows = sample if self.options.get("center_update") == "sampled" else np.s_[:]
        rules[2].step(parameters[2], gradients[2] * factor, lr * self.options.get("center_lr_scale", 1), rows)


def scenarios(kernels):
    """Every option at least once, by name."""

    def head(**options):
        return {"kernels": kernels, **options}

    scaled = plsc.LossScaling(1024, 4096, incr_every_n_steps=2)
    return {
        "arcface": Scenario(head()),
        "cosface, every class": Scenario(head(loss="CosFace", sample_ratio=1.0)),
        "sphereface, sampled update": Scenario(head(loss="SphereFace", center_update="sampled")),
        "combined margin, dense": Scenario(
            head(margin1=1.2, margin2=0.9, margin3=0.2, scale=30, center_update="dense")
        ),
        "sparse_momentum": Scenario(
            head(center_update="sparse_momentum"), optimizer="nesterov", poisoned=(1,)
        ),
        "plain softmax": Scenario(head(loss="Softmax"), lr=0.5),
        "adaface": Scenario(head(loss="AdaFace"), poisoned=(2,)),
        "sub-centres and filtering": Scenario(head(sub_centers=3, interclass_filtering_threshold=0.4)),
        "replicated": Scenario(head(model_parallel=False, loss="AdaFace"), {"grad_norm_clip": 5.0}),
        "positives above the quota, on one rank": Scenario(head(sample_ratio=0.04), highest_label=20),
        "dynamic batch": Scenario(head(), dynamic_batch=True),
        "another loss term": Scenario(head(), {"loss_scaling": scaled}, extra_loss=True, poisoned=(1,)),
        "clipping": Scenario(head(), {"grad_norm_clip": 2.0, "loss_scaling": scaled}, lr=0.05),
        "accumulation": Scenario(
            head(sample_ratio=0.08), {"accumulate_steps": 3, "loss_scaling": scaled}, poisoned=(4,)
        ),
        "accumulation, sampled": Scenario(
            head(center_update="sampled", sample_ratio=0.08), {"accumulate_steps": 2}
        ),
        "decoupled decay": Scenario(head(), {"decoupled_decay": 2.0}, decay=0.0),
        "own centre settings": Scenario(head(center_momentum=0.0, center_lr_scale=0.3)),
        "sgd": Scenario(head(), optimizer="sgd"),
        "adamw, sampled": Scenario(head(center_update="sampled"), optimizer="adamw", lr=0.001),
        "adamw, dense": Scenario(head(), optimizer="adamw", lr=0.001),
    }
