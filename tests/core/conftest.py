import pytest


@pytest.fixture
def eager_drafts(monkeypatch):
    """The shared balance never runs out, so that even a text without a pattern gets drafts."""
    monkeypatch.setattr("trtgen.core.speculation.ALLOWANCE", 16)
