"""`plsc gallery`, from a checkout."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parent.parent)

from plsc.commands import run

if __name__ == "__main__":
    sys.exit(run("gallery", sys.argv[1:]))
