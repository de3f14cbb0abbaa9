"""The passes on a Paddle 2 program, called as arcface_paddle calls them.

    python examples/paddle2_program.py

It runs on Paddle 2.6 and, as a ProgramDesc program, on Paddle 3. Class centres are columns of the weight.
"""

import contextlib
from typing import Any

import numpy as np
import paddle
from paddle import static

import passes

CLASSES = 1000
WIDTH = 16
SAMPLED = 50
WEIGHT = "dist@fc@rank@00000"


def program_desc_mode() -> contextlib.AbstractContextManager[Any]:
    paddle.enable_static()
    return contextlib.nullcontext() if paddle.__version__.startswith("2.") else paddle.pir_utils.OldIrGuard()


def build() -> paddle.Tensor:
    """Pull each sampled centre towards a feature, with dynamic loss scaling. Returns the loss."""
    features = static.data("features", [WIDTH, SAMPLED], "float32")
    classes = static.data("classes", [SAMPLED], "int64")
    weight = static.create_parameter([WIDTH, CLASSES], "float32", name=WEIGHT)
    centers = paddle.gather(weight, classes, axis=1)
    loss = paddle.mean(paddle.nn.functional.square_error_cost(centers, features))
    optimizer = paddle.optimizer.Momentum(learning_rate=20.0, momentum=0.9, weight_decay=5e-6)
    static.amp.decorate(optimizer, init_loss_scaling=1024.0).minimize(loss)
    return loss


def main() -> list[float]:
    with program_desc_mode():
        program = static.Program()
        startup = static.Program()
        with static.program_guard(program, startup):
            loss = build()

        print(passes.gather_optimization_pass(program, "dist@fc@rank"))
        print(passes.amp_pass(program, "dist@fc@rank"))

        rng = np.random.default_rng(0)
        executor = static.Executor()
        truth = rng.normal(size=(WIDTH, CLASSES)).astype(np.float32)
        losses = []
        with static.scope_guard(static.Scope()):
            executor.run(startup)
            for _ in range(200):
                classes = rng.choice(CLASSES, SAMPLED, replace=False)
                feed = {"features": truth[:, classes], "classes": classes}
                losses.append(float(executor.run(program, feed=feed, fetch_list=[loss])[0]))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main()
