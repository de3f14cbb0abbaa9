"""The CPU loops' cases again, under AddressSanitizer and at each vector width.

Masked vector loads are invisible to the sanitizer. The build without AVX does the same ones lane by lane.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from plsc.kernels import build
from tests.kernels.standalone import targets

pytestmark = pytest.mark.system

FOLDER = Path(__file__).parent
WIDTHS = ["asan", "asan_no_avx512", "asan_no_avx"] if platform.machine() == "x86_64" else ["asan"]
# The cases must need neither framework.
PYTEST = "import sys, pytest; sys.modules.update(paddle=None, torch=None); sys.exit(pytest.main())"


def runtime(name):
    return build.run_compiler([*build.cpu_compiler(), f"-print-file-name={name}"]).strip()


@pytest.mark.parametrize("target", WIDTHS)
def test_the_loops_pass_their_cases_and_touch_nothing_else(target):
    families = sorted(build.families("cpu"))
    for family in families:
        targets.built(target, family)
    variables = {
        # The sanitizer looks for C++'s exceptions when it starts, and Python does not link to them.
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2",
        "OMP_WAIT_POLICY": "passive",
        "PLSC_KERNEL_TARGETS": target,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    files = [FOLDER / f"test_{family}.py" for family in families]
    options = ["--quiet", "--capture=no", "-p", "no:cacheprovider", "-k", "not same_bits"]
    command = [sys.executable, "-c", PYTEST, *options, *files]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]
