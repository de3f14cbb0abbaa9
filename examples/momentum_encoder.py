"""A momentum-encoder step with shuffled batch norm, as in MoCo (He et al., CVPR 2020), without its queue.

    python -m paddle.distributed.launch --nproc_per_node 2 examples/momentum_encoder.py

Batch norm works on each rank's own samples. If a query and its key were normalised with the same samples, the
statistics would give the pair away. So the keys are encoded in a shuffled order, and put back afterwards.
"""

import numpy as np
import paddle
from paddle import nn, static
from paddle.nn import functional

import plsc

INPUTS = 32
EMBEDDING = 16
BATCH = 32
STEPS = 200
KEY_MOMENTUM = 0.9
TEMPERATURE = 0.2


def encoder() -> nn.Layer:
    return nn.Sequential(nn.Linear(INPUTS, 64), nn.BatchNorm1D(64), nn.ReLU(), nn.Linear(64, EMBEDDING))


def build() -> paddle.Tensor:
    query_encoder = encoder()
    key_encoder = encoder()
    # The momentum is an input, so that the first step can set it to 0 and copy the query encoder.
    keep = static.data("keep", [1], "float32")
    for leader, follower in zip(query_encoder.parameters(), key_encoder.parameters(), strict=True):
        if not leader.stop_gradient:  # Each encoder keeps its own batch-norm statistics.
            follower.stop_gradient = True
            paddle.assign(keep * follower + (1 - keep) * leader.detach(), follower)

    queries = query_encoder(static.data("first_view", [BATCH, INPUTS], "float32"))
    shuffled, idx_unshuffle = plsc.batch_shuffle(static.data("second_view", [BATCH, INPUTS], "float32"))
    keys = plsc.batch_unshuffle(key_encoder(shuffled), idx_unshuffle)

    logits = paddle.matmul(functional.normalize(queries), functional.normalize(keys), transpose_y=True)
    loss = functional.cross_entropy(logits / TEMPERATURE, paddle.arange(BATCH))
    plsc.minimize(paddle.optimizer.Momentum(0.05, 0.9, parameters=query_encoder.parameters()), loss)
    return loss


def main() -> None:
    plsc.init()
    rank = paddle.distributed.get_rank()
    loss = build()
    executor = static.Executor()
    random = np.random.default_rng(rank)
    executor.run(static.default_startup_program())
    for number in range(STEPS + 1):
        # Half of the inputs say which sample it is; the other half are noise, different in each view.
        views = random.normal(size=(2, BATCH, INPUTS)).astype("float32")
        views[1, :, : INPUTS // 2] = views[0, :, : INPUTS // 2]
        keep = np.array([KEY_MOMENTUM if number else 0], "float32")
        feed = {"first_view": views[0], "second_view": views[1], "keep": keep}
        (value,) = executor.run(feed=feed, fetch_list=[loss])
        if rank == 0 and number % 50 == 0:
            print(f"step {number}: loss {value:.3f}")


if __name__ == "__main__":
    main()
