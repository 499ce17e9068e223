import functools

import pytest
from deep_cases import Changed


@pytest.fixture
def changed(project, monkeypatch):
    return functools.partial(Changed, project, monkeypatch)
