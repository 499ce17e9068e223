"""Where the stages of a `dvc.yaml` run, which their `dvc.lock` does not say."""

from __future__ import annotations

import functools
import itertools
import json
import re
from pathlib import Path
from typing import Any

import yaml

from gm.config.tables import read_toml

_NAME = re.compile(r"\$\{(.*?)\}")


class _TextLoader(yaml.SafeLoader):
    """Follows merge keys, and takes every scalar as text: DVC writes YAML 1.2, in which a file may be named `no`."""


_TextLoader.yaml_implicit_resolvers = {"<": yaml.SafeLoader.yaml_implicit_resolvers["<"]}


def read_yaml(path: Path) -> Any:
    return yaml.load(path.read_bytes(), _TextLoader) or {}


def folders_in(plan: Path) -> dict[str, str]:
    """The `wdir` of each stage that has one, by its name in the lock. Raises `LookupError` for an unknown variable."""
    planned, found = read_yaml(plan), {}
    for name, stage in planned.get("stages", {}).items():
        if folder := stage.get("do", stage).get("wdir"):
            known = _variables(plan.parent, planned.get("vars", [])) if _NAME.search(f"{folder}{stage}") else {}
            for suffix, own in _repeats(stage, known).items():
                found[name + suffix] = _filled(folder, known | own)
    return found


def _variables(folder: Path, declared: list[Any]) -> dict[str, Any]:
    known: dict[str, Any] = {}
    for source in ("params.yaml", *declared):
        own = _read_variables(folder / source.partition(":")[0]) if isinstance(source, str) else source
        known |= {
            name: known[name] | value if isinstance(known.get(name), dict) else value for name, value in own.items()
        }
    return known


def _read_variables(path: Path) -> Any:
    """Numbers are text, as in a plan. JSON is YAML."""
    if path.suffix == ".py" or not path.is_file():
        return {}
    if path.suffix == ".toml":
        return json.loads(json.dumps(read_toml(path), default=str), parse_int=str, parse_float=str)
    return read_yaml(path)


def _repeats(stage: dict[str, Any], known: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The variables of each stage that this one stands for, by the end of its name."""
    if "matrix" in stage:
        axes = {name: _filled(values, known) for name, values in stage["matrix"].items()}
        named = [[(v if isinstance(v, str) else f"{name}{at}", v) for at, v in enumerate(axes[name])] for name in axes]
        rows = ([*zip(*row, strict=True)] for row in itertools.product(*named))
        items = {"-".join(words): dict(zip(axes, values, strict=True)) for words, values in rows}
    elif "foreach" not in stage:
        return {"": {}}
    elif isinstance(items := _filled(stage["foreach"], known), list):
        are_words = all(isinstance(item, str) for item in items)
        items = {item if are_words else str(at): item for at, item in enumerate(items)}
    return {f"@{key}": {"key": key, "item": item} for key, item in items.items()}


def _filled(value: Any, known: dict[str, Any]) -> Any:
    def look_up(found: re.Match[str]) -> Any:
        words = re.findall(r"[^.\[\]\s]+", found[1])
        return functools.reduce(lambda held, word: held[int(word) if isinstance(held, list) else word], words, known)

    if not isinstance(value, str):
        return value
    return look_up(whole) if (whole := _NAME.fullmatch(value)) and value.count("$") == 1 else _NAME.sub(look_up, value)
