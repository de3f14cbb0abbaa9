import pytest

from plsc import device
from plsc.device import trial


@pytest.fixture(autouse=True)
def card(fresh_program):
    """The stand-in, with its log started. The CUDA head is taken without its comparison."""
    device.current().take_log()
    with trial.under_way():
        yield device.current()
