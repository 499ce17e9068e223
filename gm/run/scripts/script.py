"""`gm.Script`."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping

from gm.errors import UsageError

TEMPORARY = "{tmp}"


class Script:
    """A Python program with its arguments, which a case may return. See docs/guides/training.md.

    `gm.Script("-m", "package", ...)` runs a module. `{tmp}` in an argument or a variable is a new folder for each pass.
    `processes` starts so many ranks, as `torchrun` would.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        processes: int = 1,
    ) -> None:
        if type(processes) is not int or processes < 1:
            raise UsageError(f"`processes` takes a whole number from 1 up, not {processes!r}.")
        self.processes = processes
        if not isinstance(env, (Mapping, type(None))):
            raise UsageError(f'`env` takes a dict, such as {{"NAME": "value"}}, and not {env!r}.')
        for each in (path, *args, *(env or {}), *(env or {}).values()):
            if not isinstance(each, (str, os.PathLike)):
                raise UsageError(f"A script's arguments and variables are text, and {each!r} is not. Use `str()`.")
        self.words = tuple(os.fspath(each) for each in (path, *args))
        self.env = {name: os.fspath(value) for name, value in (env or {}).items()}
        if self.words == ("-m",):
            raise UsageError('Name the module to run, as in `gm.Script("-m", "package.train")`.')

    @property
    def is_module(self) -> bool:
        return self.words[0] == "-m"

    @property
    def name(self) -> str:
        """Its path, or its module."""
        return self.words[self.is_module]

    def in_folder(self, temporary: str) -> Script:
        words = (word.replace(TEMPORARY, temporary) for word in self.words)
        env = {name: value.replace(TEMPORARY, temporary) for name, value in self.env.items()}
        return Script(*words, env=env, processes=self.processes)

    def __repr__(self) -> str:
        return f"gm.Script({shlex.join(self.words)})"
