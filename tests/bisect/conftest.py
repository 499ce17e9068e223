import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where bisections work. Each must leave it empty."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache" / name)
    folder = tmp_path / "cache/gm/bisect"
    yield folder
    assert not list(folder.glob("*"))
