"""The classifier with its loss and its update, built through the public API."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import plsc
from benchmarks.harness import Case, floor, ours, peer
from plsc.timing.clock import median_seconds


@dataclass(frozen=True)
class Head:
    classes: int = 1_000_000
    dim: int = 512
    batch: int = 128  # of all ranks together
    ratio: float = 0.1
    optimizer: str = "momentum"
    options: dict[str, Any] = field(default_factory=dict)  # of LargeScaleClassifier
    step_options: dict[str, Any] = field(default_factory=dict)  # of plsc.minimize


def in_plsc(head: Head) -> float:
    plsc.init("cpu")
    import paddle

    from plsc.distributed import job

    batch = head.batch // job.world_size()
    features = paddle.create_parameter([batch, head.dim], "float32")
    if head.optimizer == "adamw":
        optimizer = paddle.optimizer.AdamW(1e-3, weight_decay=0.1)
    else:
        optimizer = paddle.optimizer.Momentum(0.1, 0.9, weight_decay=5e-4)
    classifier = plsc.LargeScaleClassifier(head.classes, head.dim, head.ratio, **head.options)
    loss = classifier(features, paddle.static.data("labels", [batch], "int64"))
    plsc.minimize(optimizer, loss, **head.step_options)
    executor = paddle.static.Executor(paddle.CPUPlace())
    executor.run(paddle.static.default_startup_program())
    random = np.random.default_rng(job.rank())

    def step() -> None:
        (value,) = executor.run(feed={"labels": random.integers(head.classes, size=batch)}, fetch_list=[loss])
        if not np.isfinite(value):
            raise RuntimeError("the loss is not finite, so the update was skipped")

    return median_seconds(step, agree=lambda seconds: max(job.all_gather_json(seconds)))


def in_pytorch(head: Head, is_dense: bool) -> float:
    import torch

    from benchmarks.baseline.head import DenseHead, HeadSettings, SampledHead, random_centers

    settings = HeadSettings(head.ratio)
    if head.optimizer == "adamw":
        settings = replace(settings, optimizer="adamw", rate=1e-3, weight_decay=0.1)
    kind = DenseHead if is_dense else SampledHead
    classifier = kind(random_centers(head.classes, head.dim), settings)
    features = torch.randn(head.batch, head.dim, requires_grad=True)
    return median_seconds(lambda: classifier.step(features, torch.randint(head.classes, (head.batch,))))


def products(head: Head) -> float:
    random = np.random.default_rng(0)
    features = random.random((head.batch, head.dim), np.float32)
    rows = random.random((int(head.classes * head.ratio), head.dim), np.float32)
    logits = np.empty((len(features), len(rows)), np.float32)
    by_features = np.empty_like(features)
    by_rows = np.empty_like(rows)

    def step() -> None:
        np.matmul(features, rows.T, out=logits)
        np.matmul(logits, rows, out=by_features)
        np.matmul(logits.T, features, out=by_rows)

    return median_seconds(step)


def own_margin(cosine: Any, norm: Any) -> Any:
    return cosine - 0.35 - 0.001 * norm


def beside_pytorch() -> Iterator[Case]:
    heads = {
        "1,000,000 classes, batch 128": Head(),
        "1,000,000 classes, batch 512": Head(batch=512),
        "200,000 classes, batch 128, AdamW": Head(classes=200_000, optimizer="adamw"),
        "20,000 classes, batch 64": Head(classes=20_000, batch=64),
    }
    for name, head in heads.items():
        contenders = [
            ours(in_plsc, head),
            peer("PyTorch, compiled", in_pytorch, head, False),
            peer("PyTorch, dense", in_pytorch, head, True),
            floor("The three products", products, head),
        ]
        yield Case(name, contenders, shows_memory=True)


def options() -> Iterator[Case]:
    base = Head(classes=400_000)
    heads = {"The defaults": base}
    for name, value in [
        ("center_update", "sampled"),
        ("center_update", "sparse_momentum"),
        ("center_update", "dense"),
        ("center_dtype", "bfloat16"),
        ("center_momentum", 0),
        ("kernels", "graph"),
    ]:
        heads[f"`{name}: {value}`"] = replace(base, options={name: value})
    heads["A margin of your own"] = replace(base, options={"loss": f"{__name__}:own_margin"})
    heads["`grad_norm_clip: 5`"] = replace(base, step_options={"grad_norm_clip": 5})
    for name, head in heads.items():
        yield Case(name, [ours(in_plsc, head)], shows_memory=True)
    yield Case("Two ranks of one thread", [ours(in_plsc, base, ranks=2)], shows_memory=True)


def class_counts() -> Iterator[Case]:
    for classes, ratio in [(20_000, 1), (200_000, 0.1), (2_000_000, 0.01)]:
        head = Head(classes=classes, ratio=ratio)
        yield Case(f"{classes:,} classes, ratio {ratio}", [ours(in_plsc, head)], shows_memory=True)
    large = Head(classes=200_000, ratio=1, batch=2048)
    yield Case("200,000 classes, ratio 1, batch 2,048", [ours(in_plsc, large)], shows_memory=True)
