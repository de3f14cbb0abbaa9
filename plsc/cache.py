"""Where things that can be made again are kept: built kernels and data indexes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "plsc"
    return Path(os.environ.get("PLSC_CACHE_DIR") or default)
