import pytest

from torchplan.native.fused import NativeFused


@pytest.fixture
def fused_calls(monkeypatch):
    """Grows by the parts of each fused layer that runs forward."""
    calls, forward = [], NativeFused.forward

    def counted(self, *arguments):
        calls.append(self.parts)
        return forward(self, *arguments)

    monkeypatch.setattr(NativeFused, "forward", counted)
    return calls
