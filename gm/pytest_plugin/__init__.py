"""The pytest bridge. pytest loads this module in every run, so it imports nothing of weight until a golden is used."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from gm.pytest_plugin.session import SESSION, Session

if TYPE_CHECKING:
    from gm.pytest_plugin.fixture import GoldenFixture


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("gm", "golden outputs (gm)")
    group.addoption("--gm-regenerate", action="store_true", help="Record goldens, from passing tests only.")
    group.addoption("--gm-reason", metavar="TEXT", help="Why goldens change. Needed where a result contradicts one.")
    group.addoption("--gm-supersede", action="store_true", help="The tests changed: open new revisions.")
    group.addoption("--gm-diverge", action="store_true", help="This environment really differs: mark its goldens.")
    group.addoption("--gm-cases", action="store_true", help="Collect each @gm.case as a test.")
    group.addoption("--gm-exact", action="store_true", help="Fail where this environment has no golden.")
    group.addoption("--gm-strict", action="store_true", help="Fail if a golden that could be checked here was not.")
    group.addoption("--gm-deep", action="store_true", help="Always check in float64, and operator by operator.")
    group.addoption("--gm-no-deep", action="store_true", help="Check only the outputs.")
    group.addoption("--gm-no-diagnose", action="store_true", help="Do not run a failing model again to find the cause.")
    group.addoption("--gm-no-candidates", action="store_true", help="Fail sooner, and leave no new candidates.")


def pytest_configure(config: pytest.Config) -> None:
    session = config.stash[SESSION] = Session(config)
    config.pluginmanager.register(session, "gm-session")
    if config.getoption("gm_cases"):
        from gm.pytest_plugin.collect import CaseCollection

        config.pluginmanager.register(CaseCollection(session), "gm-cases")


@pytest.fixture
def gm_golden(request: pytest.FixtureRequest) -> GoldenFixture:
    """Check a model or a value against its golden: `run`, `check` and `lookup`."""
    return _fixture_of(request)


@pytest.fixture
def golden(request: pytest.FixtureRequest) -> GoldenFixture:
    """The same as `gm_golden`, unless another plugin has taken this name."""
    return _fixture_of(request)  # asking for `gm_golden` would set up a second fixture for every test


def _fixture_of(request: pytest.FixtureRequest) -> GoldenFixture:
    from gm.pytest_plugin.fixture import GoldenFixture

    return GoldenFixture(request.config.stash[SESSION], request.node)
