import subprocess
import sys

import pytest

from tests.launching import environment
from tests.training.runs import flags

pytestmark = pytest.mark.system

CLASSES = 400_000
DIM = 512
TABLE_BYTES = CLASSES * DIM * 4

TRAIN = """
import sys
from plsc.launcher import peak_resident_bytes as peak_bytes
from plsc.commands import run
assert run("train", sys.argv[1:]) == 0
print(peak_bytes())
"""

READ_ROWS = """
import plsc
plsc.init("cpu")
import numpy as np
from plsc import scope
from plsc.launcher import peak_resident_bytes as peak_bytes
table = np.ones((16_001, 512), np.float32)
scope.write("table", table)
part = scope.read_rows("table", 1, 16_001).nbytes
before = peak_bytes()
kept = [bytes(scope.read_rows("table", 1, 16_001)[0, :200]) for _ in range(30)]
print((peak_bytes() - before) / part)
"""


def printed_by(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], env=environment(), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return float(done.stdout.split()[-1])


def peak(output, **settings):
    sizes = {"num_classes": CLASSES, "embedding_size": DIM, "sample_ratio": 0.02, "center_momentum": 0}
    return printed_by(TRAIN, *flags(output, **{**sizes, "train_num": 2, "warmup_num": 0, **settings}))


def test_starting_saving_and_loading_make_no_second_copy_of_the_table(tmp_path):
    allowed = peak(tmp_path / "small", num_classes=100) + 1.5 * TABLE_BYTES
    assert peak(tmp_path / "run") < allowed
    assert peak(tmp_path / "run", resume=True, train_num=3) < allowed
    assert peak(tmp_path / "run", resume=True, train_num=4, center_update="sampled") < allowed


def test_the_parts_of_a_table_do_not_pile_up_in_memory():
    assert printed_by(READ_ROWS) < 1.5
