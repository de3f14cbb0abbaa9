import pytest

from plsc import device
from plsc.device import trial


@pytest.fixture(autouse=True)
def card(fresh_program, monkeypatch):
    """The simulated GPU, with its log started. The CUDA head is taken without its comparison."""
    monkeypatch.setattr(device.current(), "has_fused_attention", False)  # It has no kernel for that.
    device.current().take_log()
    with trial.under_way():
        yield device.current()
