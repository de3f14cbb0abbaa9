import paddle
import pytest

from passes.lazy import history


@pytest.fixture(autouse=True)
def own_scope():
    was_dynamic = paddle.in_dynamic_mode()
    paddle.enable_static()
    with paddle.static.scope_guard(paddle.static.Scope()):
        yield
    if was_dynamic:
        paddle.disable_static()


@pytest.fixture
def short_history(monkeypatch):
    """The ring wraps around every few steps."""
    monkeypatch.setattr(history, "SWEEP_PERIOD", 4)
