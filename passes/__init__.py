"""Rewrites of Paddle static programs that make a step cost what its lookups cost, not what the table costs.

Call them after `optimizer.minimize`. Each edits the program in place and returns a printable `Report`, or
raises `PassError` and leaves the program as it was.
"""

from passes.comparison import Comparison, compare
from passes.errors import PassError
from passes.lazy.owner import catch_up
from passes.lazy.saving import load, save, save_inference_model
from passes.report import Report
from passes.rewrites.amp import amp_pass
from passes.rewrites.gather_optimization import gather_optimization_pass
from passes.rewrites.lazy_update import lazy_momentum_pass
from passes.rewrites.pipeline import optimize_table, optimize_tables
from passes.rewrites.sampled import sampled_adam_pass, sampled_momentum_pass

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
