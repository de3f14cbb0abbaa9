"""Classification with millions of classes on Paddle's static graph."""

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plsc.distributed.joining import init as init
    from plsc.distributed.shuffle import batch_shuffle as batch_shuffle
    from plsc.distributed.shuffle import batch_unshuffle as batch_unshuffle
    from plsc.head.classifier import LargeScaleClassifier as LargeScaleClassifier
    from plsc.head.sampler import distributed_partial_fc_sample as distributed_partial_fc_sample
    from plsc.step.loss_scaling import LossScaling as LossScaling
    from plsc.step.minimize import minimize as minimize

# Imported on first use, so that data workers and a command's early checks do not load Paddle.
_HOMES = {
    "LargeScaleClassifier": "head.classifier",
    "LossScaling": "step.loss_scaling",
    "batch_shuffle": "distributed.shuffle",
    "batch_unshuffle": "distributed.shuffle",
    "distributed_partial_fc_sample": "head.sampler",
    "init": "distributed.joining",
    "minimize": "step.minimize",
}
__all__ = list(_HOMES)

# Paddle says this on import, about a way of building operators that plsc does not use.
warnings.filterwarnings("ignore", message="No ccache found")
# And this about its own `zeros_like` and `ones_like`.
warnings.filterwarnings("ignore", message="Tensor do not have 'place' interface")
# Its C++ side logs notes and warnings about its own workings on stderr; errors still show.
os.environ.setdefault("GLOG_minloglevel", "2")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plsc' has no attribute {name!r}")
    with importlib.import_module("plsc.logs").keeping_the_root_logger():
        return getattr(importlib.import_module(f"plsc.{_HOMES[name]}"), name)
