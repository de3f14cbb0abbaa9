import importlib.util
import logging
import os
import sys
import tarfile
from pathlib import Path

import pytest

import plsc  # before Paddle, whose log it quietens

# Tests run side by side and start ranks of their own; idle OpenMP threads would spin against them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Paddle formats the whole Python stack for each op that it builds, and pytest's is deep. Reports ignore this.
sys.tracebacklimit = 1

TESTS = Path(__file__).parent
# A file stays on one worker. The long ones go first, so that no worker idles while another ends one.
LONGEST_FILES = [
    "training/test_faults.py",
    "distributed/test_ranks.py",
    "convert/test_convert.py",
    "training/test_ownership.py",
    "head/test_numbers.py",
    "training/test_endings.py",
    "training/test_ranks.py",
    "training/test_python.py",
    "checkpoint/test_memory.py",
    "kernels/test_address_sanitizer.py",
    "export/test_export.py",
]
SLOW_FOLDERS = {"commands", "convert", "head", "kernels", "passes", "step", "training"}

# A command does this too, and `caplog` hears such a logger only if it was so before the test began.
logging.getLogger("plsc").propagate = False


def pytest_collection_modifyitems(items):
    places = {TESTS / file: place for place, file in enumerate(LONGEST_FILES)}
    items.sort(
        key=lambda item: (places.get(item.path, len(places)), item.path.parent.name not in SLOW_FOLDERS)
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("peers") and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch: make test-peers")


@pytest.fixture
def caplog(caplog):
    """Hears warnings only, whatever level an earlier import of Paddle has left the root logger at."""
    caplog.set_level(logging.WARNING)
    return caplog


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """`real_data("orl")` is the folder of that archive from PLSC_TEST_DATA, unpacked once."""
    root = tmp_path_factory.mktemp("real_data")

    def unpack(name):
        if "PLSC_TEST_DATA" not in os.environ:
            pytest.skip("set PLSC_TEST_DATA to the folder of test archives")
        if not (root / name).exists():
            with tarfile.open(Path(os.environ["PLSC_TEST_DATA"]) / f"{name}.tar.gz") as archive:
                archive.extractall(root, filter="data")
        return root / name

    return unpack


@pytest.fixture
def fresh_program():
    """Static mode, with empty programs, names and scope, and the same random numbers."""
    import paddle

    plsc.init()
    paddle.seed(0)
    guard = paddle.static.program_guard(paddle.static.Program(), paddle.static.Program())
    with guard, paddle.utils.unique_name.guard(), paddle.static.scope_guard(paddle.static.Scope()):
        yield


@pytest.fixture
def printed_programs(monkeypatch):
    """A list that gains an entry whenever a program is turned into text."""
    import paddle

    printed = []
    as_text = paddle.pir.Program.__str__
    monkeypatch.setattr(paddle.pir.Program, "__str__", lambda program: printed.append(1) or as_text(program))
    return printed


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
