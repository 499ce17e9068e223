import pytest
from deep_cases import Changed

from gm.run.kernels.declared import SWITCH


@pytest.fixture
def at_first(project, monkeypatch):
    """The result of a first recording, whatever that is."""

    def record(build, **options):
        case = Changed(project, monkeypatch, build, records=False, **options)
        return case.use(True).gm("regenerate", "--json").results[-1]

    return record


@pytest.fixture(autouse=True)
def _without_declarations(monkeypatch):
    monkeypatch.setattr(SWITCH, "patches", {})
    monkeypatch.setattr(SWITCH, "is_used", False)
