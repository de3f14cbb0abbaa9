import numpy as np
import paddle

import plsc


class Bare:
    """A head whose features are a parameter."""

    def __init__(self, classes=50, dim=8, batch=4, optimizer=None, minimize=(), **options):
        self.features = paddle.create_parameter([batch, dim], "float32", name="features")
        self.head = plsc.LargeScaleClassifier(classes, dim, **options)
        self.loss = self.head(self.features, paddle.static.data("y", [batch], "int64"))
        optimizer = optimizer or paddle.optimizer.Momentum(0.1, 0.9, weight_decay=5e-4)
        self.step = plsc.minimize(optimizer, self.loss, **dict(minimize))
        self.executor = paddle.static.Executor()
        self.executor.run(paddle.static.default_startup_program())

    def run(self, labels):
        loss, skipped = self.executor.run(
            feed={"y": np.array(labels)}, fetch_list=[self.loss, self.step.skipped]
        )
        assert not skipped
        return loss
