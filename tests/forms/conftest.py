from pathlib import Path

import pytest

from gm.forms.engine import Engine

SUPPORT = Path(__file__).parents[1] / "support"
HEADER = f"import sys\n\nsys.path.append({str(SUPPORT)!r})\nfrom form_cases import *\n"


@pytest.fixture(params=["export", "script"])
def form(request):
    """The name of a built-in form that is quick to convert. Every torch has one of them."""
    if absent := Engine.of(request.param).absent:
        pytest.skip(absent)
    return request.param


@pytest.fixture
def check(project):
    """Records a case file that may use `form_cases`, and gives the results of a command by form."""

    def run(text, *arguments, command="verify"):
        project.write("goldens/cases.py", f"{HEADER}\n{text}\n")
        project.record()
        results = project.gm(command, *arguments, "--json").results
        return {result["form"]: result for result in results}

    return run
