"""Import other trainers' weights, and export ours to arcface_torch.

Reading a file needs no PyTorch, and runs no code from the file.
"""

from plsc.convert.foreign import Foreign
from plsc.convert.opening import open_foreign

__all__ = ["Foreign", "open_foreign"]
