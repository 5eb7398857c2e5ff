import pytest


@pytest.fixture
def fresh_accelerate(monkeypatch):
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Trainer may leave its choice there.
    yield
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
