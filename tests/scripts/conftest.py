import json

import msgspec
import pytest

from gm.cases.discover import discover
from gm.config import Project
from gm.environment.detect import CPU
from gm.store.store import Store
from gm.workflows.check.case import check_case
from gm.workflows.request import Policy, Request

CASE = """
import json, os

def script(*words):
    return gm.Script(*words, env={"OUT": "{tmp}"}, processes=2 if "ranks" in words else 1)

def form(number, words):
    return gm.Form(f"form{number}", lambda own, _: script(own.name, *words))

@gm.case(forms=[form(*each) for each in enumerate(json.loads(os.environ.get("FORMS", "[]")))])
def case():
    return script(*json.loads(os.environ["WORDS"]))
"""


@pytest.fixture
def check(project, monkeypatch):
    """As `gm verify` without a candidate, or as `gm regenerate`. Each of `forms` is the script's other arguments."""
    project.cases(CASE)

    def run(*words, records=False, forms=()):
        monkeypatch.setenv("WORDS", json.dumps(words))
        monkeypatch.setenv("FORMS", json.dumps(forms))
        if records:
            return project.record().result
        own, asked = Project.at(project.root), Request(Policy(leaves_candidates=False))
        results = [
            msgspec.to_builtins(each.result) for each in check_case(Store(own), discover(own).cases["case"], CPU, asked)
        ]
        return results if forms else results[0]

    return run
