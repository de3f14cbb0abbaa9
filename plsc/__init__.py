"""Classification with millions of classes on Paddle's static graph."""

import importlib
import os
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plsc.distributed.joining import init as init
    from plsc.distributed.shuffle import batch_shuffle as batch_shuffle
    from plsc.distributed.shuffle import batch_unshuffle as batch_unshuffle
    from plsc.errors import Aborted as Aborted
    from plsc.errors import UserError as UserError
    from plsc.head.classifier import LargeScaleClassifier as LargeScaleClassifier
    from plsc.head.sampler import distributed_partial_fc_sample as distributed_partial_fc_sample
    from plsc.minimizing import minimize as minimize
    from plsc.models.loading import load as load
    from plsc.models.model import Model as Model
    from plsc.models.scoring import evaluate as evaluate
    from plsc.search.gallery import Gallery as Gallery
    from plsc.search.gallery import Match as Match
    from plsc.step.loss_scaling import LossScaling as LossScaling
    from plsc.training.run import Run as Run
    from plsc.training.run import train as train

__version__ = "0.2.0"

# Imported on first use, so that data workers and a command's early checks do not load Paddle.
_HOMES = {
    "Aborted": "errors",
    "Gallery": "search.gallery",
    "LargeScaleClassifier": "head.classifier",
    "LossScaling": "step.loss_scaling",
    "Match": "search.gallery",
    "Model": "models.model",
    "Run": "training.run",
    "UserError": "errors",
    "batch_shuffle": "distributed.shuffle",
    "batch_unshuffle": "distributed.shuffle",
    "distributed_partial_fc_sample": "head.sampler",
    "evaluate": "models.scoring",
    "init": "distributed.joining",
    "load": "models.loading",
    "minimize": "minimizing",
    "train": "training.run",
}
__all__ = list(_HOMES)

# Paddle says this on import, about a way of building operators that plsc does not use.
warnings.filterwarnings("ignore", message="No ccache found")
# And this about its own `zeros_like` and `ones_like`.
warnings.filterwarnings("ignore", message="Tensor do not have 'place' interface")
# And this about every batch norm that trains.
warnings.filterwarnings("ignore", message="When training, we now always track")
# Its C++ side logs notes and warnings about its own workings on stderr; errors still show.
os.environ.setdefault("GLOG_minloglevel", "2")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'plsc' has no attribute {name!r}")
    with importlib.import_module("plsc.importing").late_imports():
        return getattr(importlib.import_module(f"plsc.{_HOMES[name]}"), name)
