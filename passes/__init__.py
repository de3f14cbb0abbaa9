"""Rewrites of Paddle static programs that make a step cost what its lookups cost, not what the table costs.

Call them after `optimizer.minimize`. Each edits the program in place and returns a printable `Report`, or
raises `PassError` and leaves the program as it was.
"""

from passes.amp import amp_pass
from passes.catching_up import catch_up
from passes.comparison import Comparison, compare
from passes.errors import PassError
from passes.gather_optimization import gather_optimization_pass
from passes.lazy_update import lazy_momentum_pass
from passes.pipeline import optimize_table, optimize_tables
from passes.report import Report
from passes.sampled_adam import sampled_adam_pass
from passes.sampled_momentum import sampled_momentum_pass
from passes.saving import load, save, save_inference_model

__all__ = [
    "Comparison",
    "PassError",
    "Report",
    "amp_pass",
    "catch_up",
    "compare",
    "gather_optimization_pass",
    "lazy_momentum_pass",
    "load",
    "optimize_table",
    "optimize_tables",
    "sampled_adam_pass",
    "sampled_momentum_pass",
    "save",
    "save_inference_model",
]
