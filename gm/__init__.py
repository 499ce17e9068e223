"""Golden outputs for PyTorch models. docs/reference/api.md lists the public names; all below `gm.` is private.

Names load on first use, so that importing gm, as pytest does in every run, does not import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gm.api import Found, Report, assert_close, assert_same, diagnose, lookup
    from gm.cases.declare import case
    from gm.cases.forms import Form
    from gm.cases.seeded import rand, randn, seeded
    from gm.compare.comparators.choices import Choices
    from gm.compare.comparators.custom import Metric
    from gm.compare.comparators.detections import Detections
    from gm.compare.comparators.masked import Masked
    from gm.compare.comparators.sketch import Sketch
    from gm.compare.comparators.unordered import Unordered
    from gm.errors import GmError, Mismatch
    from gm.pytest_plugin.fixture import GoldenFixture
    from gm.pytest_plugin.mixin import GoldenMixin
    from gm.run.kernels.declared import reference
    from gm.run.scripts.script import Script
    from gm.schema import Tolerance

_HOMES = {
    "gm.api": ("Found", "Report", "assert_close", "assert_same", "diagnose", "lookup"),
    "gm.compare.comparators.choices": ("Choices",),
    "gm.compare.comparators.custom": ("Metric",),
    "gm.compare.comparators.detections": ("Detections",),
    "gm.compare.comparators.masked": ("Masked",),
    "gm.compare.comparators.sketch": ("Sketch",),
    "gm.compare.comparators.unordered": ("Unordered",),
    "gm.errors": ("GmError", "Mismatch"),
    "gm.pytest_plugin.fixture": ("GoldenFixture",),
    "gm.pytest_plugin.mixin": ("GoldenMixin",),
    "gm.run.kernels.declared": ("reference",),
    "gm.run.scripts.script": ("Script",),
    "gm.schema": ("Tolerance",),
    "gm.cases.declare": ("case",),
    "gm.cases.forms": ("Form",),
    "gm.cases.seeded": ("rand", "randn", "seeded"),
}

__all__ = [
    "Choices",
    "Detections",
    "Form",
    "Found",
    "GmError",
    "GoldenFixture",
    "GoldenMixin",
    "Masked",
    "Metric",
    "Mismatch",
    "Report",
    "Script",
    "Sketch",
    "Tolerance",
    "Unordered",
    "assert_close",
    "assert_same",
    "case",
    "diagnose",
    "lookup",
    "rand",
    "randn",
    "reference",
    "seeded",
]

if not TYPE_CHECKING:  # a type checker should still see a misspelt name as an error

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(home), name)
                return value
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version("gm-goldens")
        raise AttributeError(f"module 'gm' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
