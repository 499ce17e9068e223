"""One file of DVC's settings. It is read and written with configobj, as DVC does, and keeps its comments."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path

from configobj import ConfigObj, ConfigObjError, InterpolationError

from gm.errors import StoreError
from gm.store.atomic import rewrite

_INDENT = "    "  # DVC's own


def read_config(path: Path) -> ConfigObj:
    """Empty if there is no such file. An error quotes nothing from it, since it may hold a remote's password."""
    try:
        exists = os.path.exists(path)  # noqa: PTH110 (pathlib raises below a home folder that cannot be entered)
        return _parsed(path.read_bytes() if exists else b"")
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError:
        problem = "it is not UTF-8. Save it as that"
    except InterpolationError:
        problem = "a value holds %(NAME)s, and NAME is no other setting. Correct it"
    except ConfigObjError as error:
        problem = f"line {error.line_number} is no valid section or setting, or repeats one. Correct it"
    raise StoreError(f"{path} cannot be read: {problem}.")


@contextlib.contextmanager
def editing_config(path: Path) -> Iterator[ConfigObj]:
    """A file's settings, to change. The file is written only if they did change, and will read back as they are."""
    config = read_config(path)
    before = _as_written(config)
    yield config
    if _as_written(config) == before:
        return
    config.encoding, config.BOM = "utf-8", False  # DVC refuses a byte-order mark
    config.indent_type = config.indent_type or _INDENT
    with contextlib.suppress(ConfigObjError, UnicodeError):
        config.write(file := io.BytesIO())
        if _as_written(_parsed(file.getvalue())) == _as_written(config):
            rewrite(path, file.getvalue())
            return
    raise StoreError("DVC's settings cannot hold the remote's URL, or one of its options. Choose a plainer one.")


def _parsed(data: bytes) -> ConfigObj:
    config = ConfigObj(io.BytesIO(data), raise_errors=True)
    config.dict()  # fills in each %(NAME)s, which may fail
    return config


def _as_written(config: ConfigObj) -> object:
    """Its values, with no %(NAME)s filled in, now or later."""
    config.interpolation = False
    return config.dict()
