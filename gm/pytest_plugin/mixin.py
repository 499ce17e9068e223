"""`self.golden` for `unittest.TestCase`."""

from __future__ import annotations

import contextlib
import functools
import re
import unittest
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from gm.errors import UsageError
from gm.pytest_plugin.session import SESSION

if TYPE_CHECKING:
    from gm.pytest_plugin.fixture import GoldenFixture
    from gm.pytest_plugin.ledger import RunningCheck

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_LABEL_LENGTH = 80  # of one value: a config's text is longer, and changes with its library's version


class GoldenMixin:
    """Gives the tests of a `unittest.TestCase` the `golden` fixture as `self.golden`, when pytest runs them."""

    _gm_test: _Test | None = None

    @property
    def golden(self) -> GoldenFixture:
        if self._gm_test is None:
            raise UsageError("`self.golden` works only inside a test that pytest runs. Run this file with `pytest`.")
        return self._gm_test.fixture()

    @pytest.fixture(autouse=True)
    def _gm_start(self, request: pytest.FixtureRequest) -> None:
        """`subTest` is replaced on the instance, so that the order of the base classes does not matter."""
        test = self._gm_test = _Test(request)
        if isinstance(self, unittest.TestCase):
            vars(self)["subTest"] = functools.partial(test.subtest, functools.partial(type(self).subTest, self))


class _Test:
    def __init__(self, request: pytest.FixtureRequest) -> None:
        self._session, self._item = request.config.stash[SESSION], request.node
        self._labels: list[str] = []  # of the subtests that are running
        self._made: list[RunningCheck] = []  # the checks so far

    def fixture(self) -> GoldenFixture:
        from gm.pytest_plugin.fixture import GoldenFixture

        self._made = self._session.ledger.checks_of(self._item, marks_skips=True)
        return GoldenFixture(self._session, self._item, self._labels)

    @contextlib.contextmanager
    def subtest(self, original: Callable[..., Any], /, *message: object, **params: object) -> Iterator[None]:
        """Its checks are named after it, so that skipping one subtest does not renumber those of the others."""
        words = [*map(_label, message), *(f"{name}={_label(value)}" for name, value in params.items())]
        before = len(self._made)
        self._labels.append(",".join(words))
        try:
            with original(*message, **params):
                try:
                    yield
                except (unittest.SkipTest, pytest.skip.Exception):
                    for held in self._made[before:]:
                        held.is_skipped = True
                    raise
        finally:
            self._labels.pop()


def _label(value: object) -> str:
    """The same text in every run."""
    if isinstance(value, (str, int, float)):
        return str(value)
    text = getattr(value, "__name__", None) or _ADDRESS.sub("", repr(value))
    return text if len(text) <= _LABEL_LENGTH and "\n" not in text else type(value).__name__
