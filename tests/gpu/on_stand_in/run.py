"""pytest as a file, which is what the launcher takes."""

import sys

import pytest

sys.exit(pytest.main())
