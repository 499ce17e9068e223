import msgspec
import pytest
from deep_cases import Changed

from gm.cases.build import built
from gm.cases.discover import discover
from gm.config import Project
from gm.environment.detect import CPU
from gm.store.store import Store
from gm.variant import Variant
from gm.workflows.check.model import ModelCheck
from gm.workflows.check.path import check_model
from gm.workflows.check.verdict import Subject
from gm.workflows.request import Policy


class ChangedRun(Changed):
    def quickly(self, changed, precision="fp32", deep=None):
        """As `gm verify`, without the candidate that takes most of a failure's time."""
        project = Project.at(self.use(changed).root)
        case = discover(project).cases["case"]
        with built(case, CPU) as runner:
            subject = Subject.of(Store(project), "case")
            check = ModelCheck(subject, runner, Policy(deep=deep, leaves_candidates=False), case.precisions)
            return msgspec.to_builtins(check_model(check, [Variant(precision)])[0].result)


@pytest.fixture
def changed(project, monkeypatch):
    return lambda *arguments, **options: ChangedRun(project, monkeypatch, *arguments, **options)
