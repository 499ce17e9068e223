"""Taps: what enters and leaves each module inside a form.

hooks     for forms that still call the modules: quantised, parallel, and compiled, since torch.compile traces hooks
returned  the model is converted with hooks that make it return the taps, for graphs that are traced
packed    the same in a single tensor, for a conversion that keeps only the first output
scripted  each scripted module is called with the inputs that its eager twin gets
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gm.environment.detect import CPU
from gm.forms.copying import copy_of
from gm.forms.engine import Tapping
from gm.forms.naming import views
from gm.forms.source import Model
from gm.run.gathering import gathered
from gm.run.model_parts import ModelParts
from gm.run.settings import without_fused_transformer
from gm.run.state import GlobalRandom
from gm.run.stream import Crossing, Interceptor, Stream
from gm.run.trace.recorder import Recorder, tensors_at
from gm.schema import Site
from gm.tensors.kinds import dense
from gm.tensors.tree import flatten, mapped, tensors_in


class Untappable(Exception):
    """Why a way of tapping does not suit a form."""


Taps = dict[Site, list[Tensor]]  # in the order of the pass
Convert = Callable[[Model], Model]
Run = Callable[[Model], Any]  # makes one pass, on the case's inputs
_Seen = list[tuple[str, bool, list[Tensor]]]


def tapped(tapping: Tapping, model: Model, convert: Convert, run: Run) -> Taps:
    """Raises `Untappable`, or whatever the conversion does, if the form cannot be tapped in this way."""
    if tapping in ("returned", "packed"):
        seen = _returned(model, convert, run, packs=tapping == "packed")
    else:
        seen = (_by_hooks if tapping == "hooks" else _scripted)(model, convert, run)
    copies = _Copies()
    for name, leaving, tensors in seen:
        copies.take(copies.site(name, "output" if leaving else "input"), None, tensors)
    return copies.kept


class _Copies(Recorder[list[Tensor]]):
    """It is told of the calls afterwards, since a tracer or a compiler can follow no more of a hook than a list."""

    def keep(self, site: Site, owner: str | None, tensors: list[Tensor]) -> list[Tensor]:
        return [dense(gathered(tensor)).detach().as_subclass(Tensor).cpu() for tensor in tensors]


def floats_at(value: Any, leaving: bool) -> list[Tensor]:
    return tensors_at(value, lambda t: (t.is_floating_point() or t.is_quantized) and not t.is_nested, leaving=leaving)


def _by_hooks(model: Model, convert: Convert, run: Run) -> _Seen:
    kinds = {name: type(module) for name, module in ModelParts.of(model).modules().items()}
    converted, seen = convert(model), _Seen()
    reached = [view for each in (converted, model) for view in views(ModelParts.of(each).modules(), kinds)]
    modules = {id(module): (name, module) for view in reached for name, module in view.items()}.values()
    folded = {name for name, module in modules if type(module) is nn.Identity and kinds[name] is not nn.Identity}
    for name, module in modules:
        if not isinstance(module, torch.jit.ScriptModule):
            _hook(name, module, seen)
    run(converted)
    if len(kinds) > 1 and not any(name for name, *_ in seen):
        raise Untappable("it calls none of the model's modules")
    return _without_folded(seen, folded)


def _without_folded(seen: _Seen, folded: set[str]) -> _Seen:
    """A convolution that has absorbed its norm and its ReLU gives what leaves the last of them."""
    kept = _Seen()
    for name, leaving, tensors in seen:
        if name in folded and not leaving and kept and kept[-1][1]:
            kept[-1] = (*kept[-1][:2], [])
        kept.append((name, leaving, [] if name in folded and not leaving else tensors))
    return kept


def _hook(name: str, module: nn.Module, seen: _Seen) -> None:
    def note(leaving: bool, value: Any) -> None:
        seen.append((name, leaving, [tensor.detach().clone() for tensor in floats_at(value, leaving)]))

    module.register_forward_pre_hook(lambda _, args: note(False, args))
    module.register_forward_hook(lambda _, args, output: note(True, output))


def _returned(model: Model, convert: Convert, run: Run, *, packs: bool) -> _Seen:
    seen, layout = _Seen(), list[tuple[str, bool, list[Any]]]()
    for name, module in ModelParts.of(model).modules().items():
        _hook(name, module, seen)

    def collect() -> Any:
        tensors = [tensor for *_, own in seen for tensor in own]
        layout[:] = [(n, at, [[*map(int, t.shape)] if packs else None for t in own]) for n, at, own in seen]
        seen.clear()
        return torch.cat([tensor.float().flatten() for tensor in tensors]) if packs else tuple(tensors)

    def exposed(*args: Any, **kwargs: Any) -> Any:
        model(*args, **kwargs)
        return collect()

    if isinstance(model, nn.Module):
        model.register_forward_hook(lambda *_: collect())
    with without_fused_transformer():
        value = run(convert(model if isinstance(model, nn.Module) else exposed))
    found = [leaf for leaf in flatten(gathered(value)).leaves.values() if isinstance(leaf, Tensor)]
    shapes = [shape for *_, own in layout for shape in own]
    if packs and len(found) == 1:
        pieces = found[0].split([math.prod(shape) for shape in shapes])
        found = [piece.view(shape) for piece, shape in zip(pieces, shapes, strict=True)]
    if not shapes or len(found) != len(shapes):
        raise Untappable("it does not return what the model returns")
    rest = iter(found)
    return [(name, leaving, [next(rest) for _ in own]) for name, leaving, own in layout]


def _scripted(model: Model, convert: Convert, run: Run) -> _Seen:
    eager = copy_of(model)
    parts, modules = ModelParts.of(eager), ModelParts.of(convert(model)).modules()
    scripts = {name: module for name, module in modules.items() if isinstance(module, torch.jit.ScriptModule)}
    twins = _BesideScripts(next(iter(views(scripts, parts.modules())), {}))
    with without_fused_transformer(), Stream(parts, [twins]).open():
        run(eager)
    if not any(tensors for name, _, tensors in twins.seen if name or len(parts.modules()) == 1):
        raise Untappable("it keeps no scripted module that can be called alone")
    return twins.seen


class _BesideScripts(Interceptor):
    """The eager model goes on from what each scripted module gives, as it will from the taps."""

    def __init__(self, scripts: Mapping[str, nn.Module]) -> None:
        self._scripts, self._outputs = scripts, list[list[Tensor]]()
        self.seen = _Seen()

    def module(self, crossing: Crossing, value: Any) -> Any:
        if not crossing.leaving:
            self._outputs.append(self._called(crossing.name, value))
            return value
        own, theirs = floats_at(value, True), self._outputs.pop()
        if [tensor.shape for tensor in own] != [tensor.shape for tensor in theirs]:
            return value
        self.seen.append((crossing.name, True, [tensor.detach().clone() for tensor in theirs]))
        replaced = dict(zip(map(id, own), theirs, strict=True))
        return mapped(lambda leaf: replaced.get(id(leaf), leaf), value)

    def _called(self, name: str, arguments: Any) -> list[Tensor]:
        """Nothing, if the module was inlined or compiled for other arguments. It draws what the eager one will."""
        for method in ("forward", "forward__0"):  # a recurrent layer has only numbered overloads
            args, kwargs = mapped(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, arguments)
            random = GlobalRandom(next((tensor.device for tensor in tensors_in(arguments)), CPU))
            try:
                return floats_at(getattr(self._scripts[name], method)(*args, **kwargs), True)
            except Exception:
                continue
            finally:
                random.restore()
        return []
