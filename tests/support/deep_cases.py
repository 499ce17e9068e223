"""A model that is recorded, changed and checked again through the command line, in this process."""

import sys
import types

import pytest
import torch

sums_16_bits_soundly = pytest.mark.skipif(torch.__version__ < (2, 2), reason="its CPU kernels sum in 16 bits")
CASE = """
import current_case

@gm.case(**current_case.options)
def case():
    return current_case.build()
"""


class Changed:
    """`build(changed)` gives the model and its inputs: as recorded, or with a fault or a refactor."""

    def __init__(self, project, monkeypatch, build, *flags, records=True, **options):
        self.project, self._build, self._current = project, build, types.SimpleNamespace(options=options)
        monkeypatch.setitem(sys.modules, "current_case", self._current)
        project.cases(CASE)
        self.use(False)
        self.recorded = project.record(*flags).results if records else []

    def use(self, changed):
        self._current.build = lambda: self._build(changed)
        return self.project

    def results(self, changed=True, *flags):
        found = self.use(changed).gm("verify", "--json", *flags).results
        return {result["precision"]: result for result in found if result["status"] != "unsupported"}

    def result(self, changed=True, *flags):
        return list(self.results(changed, *flags).values())[-1]


def verdict(result):
    return result["status"], result["cause"], result["where"]
