"""`python -m plsc`, and a file that Paddle's launcher can run."""

import sys

from plsc.commands import main

sys.exit(main())
