"""Other trainers' weights as ours, and ours as arcface_torch's. Reading needs no PyTorch and runs no code."""

from plsc.convert.foreign import Foreign
from plsc.convert.opening import open_foreign

__all__ = ["Foreign", "open_foreign"]
