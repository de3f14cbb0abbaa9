"""A token model and its data. As a script, it trains twice in one process."""

import sys

import numpy as np
import paddle

import plsc

ROWS = 5000


class Bag(paddle.nn.Layer):
    def __init__(self, embedding_size, rows):
        super().__init__()
        self.table = paddle.nn.Embedding(rows, 8)
        self.linear = paddle.nn.Linear(8, embedding_size)

    def forward(self, tokens):
        return self.linear(self.table(tokens).mean(1))


def bag(embedding_size, rows, unused):
    return Bag(embedding_size, rows)


def items(classes=30, each=8):
    """A class's items share most of their tokens."""
    random = np.random.default_rng(0)
    words = random.integers(ROWS, size=(classes, 6))
    return [(random.choice(words[n % classes], 5), n % classes) for n in range(classes * each)]


def drop_one(tokens, rng):
    tokens[rng.integers(len(tokens))] = 0
    return tokens


def pull_together(embeddings, labels):
    centres = paddle.create_parameter([30, 8], "float32")
    return (embeddings - paddle.gather(centres, labels)).square().mean()


def train(output, **settings):
    usual = {
        **{"data": items(), "backbone": Bag, "backbone_args": {"rows": ROWS}, "embedding_size": 8},
        **{"batch_size": 12, "num_workers": 0, "lr": 1, "train_num": 12, "warmup_num": 0, "fp16": False},
        **{"loss": "CosFace", "scale": 8, "log_interval_step": 1, "output": output},
    }
    return plsc.train(**usual | settings)


if __name__ == "__main__":
    parts = {"batch_size": 6, "transform": drop_one, "extra_loss": pull_together, "resume": True}
    train(sys.argv[1], train_num=3, **parts)
    assert paddle.in_dynamic_mode()
    run = train(sys.argv[1], train_num=6, on_log=lambda record: print("logged", record["step"]), **parts)
    assert run.last.name == "step-00000006"
