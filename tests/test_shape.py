"""Limits that keep the device and Paddle's internals in a few files. `make lint` checks the imports."""

import re

import pytest

from tests.launching import ROOT

PRIVATE = (
    r"paddle\.base|_C_ops|ir\.ops\b|ir_backward|extension_utils|(paddle|optimizer|tensor|collective)\._[a-z]"
)


@pytest.mark.parametrize(
    ("pattern", "most"),
    [(r"on_gpu|is_compiled_with_cuda|CUDAPlace|== \"GPU\"", 4), (PRIVATE, 8), (r"\bgc\.", 0)],
)
def test_few_files_of_plsc_use(pattern, most):
    users = [path.name for path in (ROOT / "plsc").rglob("*.py") if re.search(pattern, path.read_text())]
    assert len(users) <= most, users
