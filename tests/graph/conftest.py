from unittest import mock

import pytest

from torchplan.capture import dynamo
from torchplan.runtime.choosing import Choosing


@pytest.fixture
def made(monkeypatch):
    """Counts captures and lowerings."""
    traces, lowerings = mock.Mock(), mock.Mock()
    for owner, name, count in [(dynamo, "trace", traces), (Choosing, "lower", lowerings)]:
        real = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *it, real=real, count=count, **more: count() and real(*it, **more)
        )
    return lambda: (traces.call_count, lowerings.call_count)
