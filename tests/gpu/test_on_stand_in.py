"""The files of on_stand_in/, each under a pytest of its own: Paddle loads a device only as it is imported."""

from pathlib import Path

import pytest

from tests.gpu.stand_in.building import with_stand_in
from tests.launching import launch

pytestmark = pytest.mark.device
FOLDER = Path(__file__).with_name("on_stand_in")


@pytest.mark.parametrize(
    ("name", "ranks", "capability"),
    [
        ("strictness", 1, 80),
        ("programs", 1, 80),
        ("layers", 1, 80),
        ("trials", 1, 80),
        ("budgets", 1, 80),
        ("plans", 1, 80),
        ("old_card", 1, 75),
        ("two_ranks", 2, 80),
        ("ahead", 2, 80),
    ],
)
def test_on_the_stand_in(name, ranks, capability, tmp_path):
    environment = with_stand_in(STAND_IN_CAPABILITY=str(capability))
    arguments = FOLDER / f"{name}.py", "-q", "-p", "no:cacheprovider"
    launch(ranks, FOLDER / "run.py", *arguments, log_dir=tmp_path, timeout=900, variables=environment)
