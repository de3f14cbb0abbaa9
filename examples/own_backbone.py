"""Any Layer under the head, on one rank or several.

python examples/own_backbone.py
python -m paddle.distributed.launch --nproc_per_node 2 examples/own_backbone.py
"""

import numpy as np
import paddle
from paddle import nn, static

import plsc

CLASSES = 1000
INPUTS = 32
EMBEDDING = 64
BATCH = 64
STEPS = 300


class Backbone(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(INPUTS, 128), nn.ReLU(), nn.Linear(128, EMBEDDING))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.layers(x)


def main() -> None:
    plsc.init()
    rank = paddle.distributed.get_rank()

    features = Backbone()(static.data("x", [BATCH, INPUTS], "float32"))
    head = plsc.LargeScaleClassifier(CLASSES, EMBEDDING, sample_ratio=0.2, loss="CosFace", scale=30)
    loss = head(features, static.data("labels", [BATCH], "int64"))
    step = plsc.minimize(paddle.optimizer.Momentum(0.05, 0.9, weight_decay=5e-4), loss)
    if rank == 0:
        print(*step.reports, sep="\n")

    executor = static.Executor()
    executor.run(static.default_startup_program())
    # All ranks know the same classes, and each draws its own noisy examples of them.
    prototypes = np.random.default_rng(0).normal(size=(CLASSES, INPUTS))
    random = np.random.default_rng([1, rank])
    for number in range(STEPS + 1):
        labels = random.integers(CLASSES, size=BATCH)
        x = prototypes[labels] + 0.2 * random.normal(size=(BATCH, INPUTS))
        (value,) = executor.run(feed={"x": x.astype("float32"), "labels": labels}, fetch_list=[loss])
        if rank == 0 and number % 50 == 0:
            print(f"step {number}: loss {value:.3f}")
    print(f"rank {rank} holds {len(head.centers())} centres")


if __name__ == "__main__":
    main()
