"""The form `script`: TorchScript, by `torch.jit.script`."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from gm.cases.forms import Form
from gm.forms.builtin.wrapping import methods_in_place, yields
from gm.forms.engine import Engine
from gm.forms.source import Model
from gm.run.model_parts import ModelParts

_script: Any = getattr(torch.jit, "script", None)


def convert(model: Model, inputs: object) -> Model:
    if isinstance(model, nn.Module) and not yields(model):
        return _as_eager(model, _script(model))
    if not ModelParts.of(model).roots:
        return _script(model)
    scripts: list[Model] = []

    def script(module: nn.Module) -> dict[str, Model]:
        twin = _Scripted(module)
        scripts.append(twin.scripted)
        return twin.methods()

    whole = methods_in_place(model, script)
    return lambda *args, _reached=scripts, **kwargs: whole(*args, **kwargs)  # the taps look for the scripts


class _Scripted:
    """A scripted module that follows what the code around it does to the original, such as `eval()`."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.scripted = module, _script(module)
        self._settings = _settings_of(module)

    def methods(self) -> dict[str, Model]:
        """`forward`, and those that are marked with `torch.jit.export` or that it calls."""
        names = [name for name in self.scripted._c._method_names() if hasattr(type(self._module), name)]
        found = {name: getattr(self.scripted, name) for name in names if not name.startswith("__")}
        found["forward"] = _as_eager(self._module, self.scripted)
        return {name: functools.partial(self._call, method) for name, method in found.items()}

    def _call(self, method: Model, /, *args: Any, **kwargs: Any) -> Any:
        before, self._settings = self._settings, _settings_of(self._module)
        for (path, name), value in self._settings.items() - before.items():
            setattr(functools.reduce(getattr, filter(None, path.split(".")), self.scripted), name, value)
        return method(*args, **kwargs)


def _settings_of(root: nn.Module) -> dict[tuple[str, str], object]:
    owned = ((path, *item) for path, module in root.named_modules() for item in vars(module).items())
    return {(path, name): value for path, name, value in owned if isinstance(value, (bool, int, float, str))}


def _as_eager(module: nn.Module, scripted: Model) -> Model:
    """torchvision's detectors return their losses too once they are scripted."""
    if not hasattr(module, "eager_outputs"):
        return scripted

    def detect(*args: Any, **kwargs: Any) -> Any:
        losses, detections = scripted(*args, **kwargs)
        return losses if module.training else detections

    return detect


_GONE = f"torch {torch.__version__} no longer has TorchScript; the form `export` takes its place"
ENGINE = Engine(Form("script", convert), absent=None if _script else _GONE, tappings=("scripted",))
