import pytest
import support


@pytest.fixture(autouse=True)
def use_checkout(monkeypatch):
    """Make subprocesses import this checkout. They download nothing, so they need no network namespace."""
    monkeypatch.setenv("PYTHONPATH", str(support.REPO))
    monkeypatch.setattr(support, "OFFLINE", "env")
