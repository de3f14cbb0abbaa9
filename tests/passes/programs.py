"""Small training programs with a table, described by a `Case` that a seed can draw."""

import contextlib
import dataclasses
import random
from types import SimpleNamespace

import numpy as np
import paddle
from paddle import nn, static

ROWS = 23
WIDTH = 4
BATCH = 6
LOOKUPS_ON_ANY_AXIS = ["gather", "gather_column", "index_select"]
LOOKUPS = [*LOOKUPS_ON_ANY_AXIS, "embedding", "padded", "sparse", "cube", "indexed"]


@contextlib.contextmanager
def building():
    paddle.enable_static()
    main = static.Program()
    startup = static.Program()
    with static.program_guard(main, startup), paddle.utils.unique_name.guard():
        yield main, startup


def read(name):
    return np.array(static.global_scope().find_var(name).get_tensor())


def op_names(program):
    return [op.name().split(".")[-1] for op in program.global_block().ops]


def table_sized_ops(program, shape):
    """The ops, declarations aside, with an input or a result of that shape."""
    return {
        op.name().split(".")[-1]
        for op in program.global_block().ops
        for value in (*op.operands_source(), *op.results())
        if value.initialized() and value.is_dense_tensor_type() and value.shape == list(shape)
    } - {"data", "parameter"}


def minimize(optimizer, loss, loss_scale=None, doubles_every=5):
    if loss_scale is None:
        return optimizer.minimize(loss)
    _, optimizer = paddle.amp.decorate(nn.Identity(), optimizer, level="O1")
    scaler = paddle.amp.GradScaler(
        init_loss_scaling=loss_scale, incr_every_n_steps=doubles_every, decr_every_n_nan_or_inf=1
    )
    with paddle.amp.auto_cast(enable=False, dtype="float16"):  # or the scaler turns itself off on a CPU
        pass
    return scaler.minimize(optimizer, scaler.scale(loss))


class ClipByValue(nn.ClipGradByValue):
    """Paddle's own has no PIR form."""

    def _pir_clip(self, params_grads):
        return [(parameter, paddle.clip(grad, self.min, self.max)) for parameter, grad in params_grads]


@dataclasses.dataclass(frozen=True)
class Case:
    lookups: tuple = ("gather",)
    tables: int = 1
    axis: int = 0
    dtype: str = "float32"
    index_dtype: str = "int64"
    dynamic: bool = False
    unique: bool = False
    cast: bool = False
    optimizer: str = "momentum"
    betas: tuple = (0.9, 0.999)
    epsilon: float = 1e-3
    shared_ids: bool = False  # each lookup is made again, by ids that are computed behind it
    mu: float = 0.9
    nesterov: bool = False
    decay: float = 0.05
    own_decay: float | None = None
    own_lr: float = 1.0
    schedule: bool = False
    clip: str | None = None
    loss_scale: float | None = None

    @classmethod
    def draw(cls, seed):
        pick = random.Random(seed).choice
        axis = pick([0, 0, 1])
        kinds = LOOKUPS if axis == 0 else LOOKUPS_ON_ANY_AXIS
        lookups = tuple(pick(kinds) for _ in range(pick([1, 1, 2, 3])))
        dtype = pick(["float32", "float32", "float64"])
        unique = len(lookups) == 1 and pick([False, True])
        optimizer = pick(["momentum", "momentum", "sgd", "adam", "adamw", "adamw", "Adagrad"])
        # Under the others, L2 decay is refused.
        decays = optimizer in ("momentum", "sgd") or pick([False] * 9 + [True])
        return cls(
            lookups=lookups,
            tables=pick([1, 1, 1, 1, 1, 2]),
            axis=axis,
            dtype=dtype,
            index_dtype=pick(["int64", "int32"]),
            dynamic=pick([False, True]),
            unique=unique,
            cast=pick([False, False, True]),
            optimizer=optimizer,
            betas=pick([(0.9, 0.999), (0.9, 0.999), (0.9, 0.95), (0.5, 0.99), (0.0, 0.9)]),
            epsilon=pick([1e-3, 1e-2, 1e-1]),
            shared_ids=pick([False] * 4 + [True]) and not unique,
            mu=pick([0.9, 0.9, 0.5, 0.0]),
            nesterov=pick([False, True]),
            decay=pick([0.0, 0.05]) * (decays or optimizer == "adamw"),
            own_decay=pick([None, None, 0.2]) if decays else None,
            own_lr=pick([1.0, 0.3]),
            schedule=pick([False, True]),
            clip=pick([None, "global_norm", "global_norm", "value", "norm" if dtype == "float32" else None]),
            loss_scale=pick([None, 1024.0]) if dtype == "float32" else None,
        )

    @property
    def names(self):
        return [f"table_{number}" for number in range(self.tables)]

    @property
    def shape(self):
        return [ROWS, WIDTH] if self.axis == 0 else [WIDTH, ROWS]

    def build(self):
        with building() as (main, startup):
            batch = -1 if self.dynamic else BATCH
            target = static.data("target", [WIDTH], self.dtype)
            mix = paddle.create_parameter([WIDTH], self.dtype, attr=_attr("mix", [WIDTH], self.dtype))
            loss = 0
            results = []
            for name in self.names:
                regularizer = None if self.own_decay is None else paddle.regularizer.L2Decay(self.own_decay)
                attr = _attr(name, self.shape, self.dtype, learning_rate=self.own_lr, regularizer=regularizer)
                table = paddle.create_parameter(self.shape, self.dtype, attr=attr)
                if self.cast:
                    table = table.astype("float64" if self.dtype == "float32" else "float32")
                for number, kind in enumerate(self.lookups):
                    index = static.data(f"{name}_{number}", _index_shape(kind, batch), self.index_dtype)
                    results.append(_look_up(kind, table, index, self.axis))
                    rows = results[-1].astype(self.dtype)
                    if self.shared_ids:
                        for again in (index, paddle.remainder(index * 3, paddle.full([], ROWS, index.dtype))):
                            rows = rows - 0.3 * _look_up(kind, table, again, self.axis).astype(self.dtype)
                    rows = rows.transpose([1, 0]) if self.axis else rows
                    loss = loss + 0.2 * paddle.square(rows * mix - target).sum()
            minimize(self._optimizer(), loss, self.loss_scale)
        return SimpleNamespace(main=main, startup=startup, loss=loss, results=results)

    def _optimizer(self):
        lr = paddle.optimizer.lr.CosineAnnealingDecay(0.05, 17) if self.schedule else 0.05
        clip = {
            None: None,
            "global_norm": nn.ClipGradByGlobalNorm(1.0),
            "norm": nn.ClipGradByNorm(0.5),
            "value": ClipByValue(0.2),
        }[self.clip]
        if self.optimizer == "momentum":
            return paddle.optimizer.Momentum(
                lr, self.mu, use_nesterov=self.nesterov, weight_decay=self.decay or None, grad_clip=clip
            )
        kind = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW"}.get(self.optimizer, self.optimizer)
        decay = self.decay if kind == "AdamW" else self.decay or None
        own = {"epsilon": self.epsilon} if kind.startswith("Ada") else {}
        if kind.startswith("Adam"):
            own |= {"beta1": self.betas[0], "beta2": self.betas[1]}
        return getattr(paddle.optimizer, kind)(lr, weight_decay=decay, grad_clip=clip, **own)

    def feeds(self, steps, seed=0):
        """Unsorted indices, with repeats unless `unique`; some empty batches; some overflows if scaled."""
        rng = np.random.default_rng(seed)
        for step in range(steps):
            feed = {"target": rng.normal(size=WIDTH).astype(self.dtype)}
            if self.loss_scale and step % 7 == 3:
                feed["target"][0] = np.inf
            for name in self.names:
                for number, kind in enumerate(self.lookups):
                    batch = rng.choice([0, 1, 4, BATCH, 9]) if self.dynamic else BATCH
                    if kind != "index_select" and self.axis == 1:
                        batch = max(batch, 1)  # Paddle's own gather gives an empty result the wrong shape
                    low = -ROWS if kind == "gather" and self.axis == 0 and not self.unique else 0
                    index = rng.choice(
                        np.arange(low, ROWS), _index_shape(kind, batch), replace=not self.unique
                    )
                    feed[f"{name}_{number}"] = index.astype(self.index_dtype)
            yield feed


def _attr(name, shape, dtype, **settings):
    values = np.random.default_rng(len(name)).uniform(0.5, 1.0, shape).astype(dtype)
    return paddle.ParamAttr(name, initializer=nn.initializer.Assign(values), **settings)


def _index_shape(kind, batch):
    pairs = dict.fromkeys(("embedding", "padded", "indexed"), (batch, 2))
    return list({"gather_column": [batch, 1], "cube": [2, batch, 1], **pairs}.get(kind, [batch]))


def _look_up(kind, table, index, axis):
    if kind == "indexed":
        return table[index]
    if kind in ("embedding", "padded", "sparse", "cube"):
        return nn.functional.embedding(index, table, 2 if kind == "padded" else None, sparse=kind == "sparse")
    return (paddle.index_select if kind == "index_select" else paddle.gather)(table, index, axis)
