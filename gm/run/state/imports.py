"""A module is imported only once, so what its import changes has to last. It may enter itself in a registry."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from gm.environment.libraries import is_installed
from gm.run.blame import theirs
from gm.run.settings import setting
from gm.run.state.objects import Containers, Variables


@contextlib.contextmanager
def imports_last(kinds: Sequence[Containers | Variables]) -> Iterator[None]:
    """Python has no public hook for the end of an import."""
    machinery: Any = sys.modules["_frozen_importlib"]
    load, is_importing = machinery._find_and_load, False

    def load_for_good(name: str, *args: Any) -> Any:
        nonlocal is_importing
        package = getattr(sys.modules.get(name.partition(".")[0]), "__file__", None)
        if is_importing or name in sys.modules or (package and is_installed(package)):
            return theirs(load, name, *args)
        with contextlib.ExitStack() as stack:
            for kind in kinds:
                stack.enter_context(kind.lasting())
            is_importing = True
            try:
                return theirs(load, name, *args)
            finally:
                is_importing = False

    with setting(machinery, "_find_and_load", load_for_good):
        yield
