"""Converting one fresh model, and making one pass of the result."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from gm.cases.build import seed_everything
from gm.environment.flags import autocast, float32_flags
from gm.errors import UsageError
from gm.forms.builtin.wrapping import yields
from gm.forms.calls import Calls, calls_of, own_code
from gm.forms.engine import Caveat, Engine
from gm.forms.localise.taps import Taps, tapped
from gm.forms.naming import views
from gm.forms.source import Model, Recipe, Source, prepared
from gm.forms.steps.follow import Marks, marked, take
from gm.run.gathering import gathered
from gm.run.inputs import Inputs
from gm.run.model_parts import ModelParts
from gm.run.runner import weighting
from gm.tensors.kinds import dense, is_inexact
from gm.tensors.tree import Tree, flatten

_BAKED = (
    "The trace keeps a value or a branch of these inputs, at {}. It may be wrong for others, which gm does not try."
)


@dataclass(frozen=True)
class Product:
    """What one process made of a form, on the CPU. A pass for taps gives nothing else."""

    tree: Tree | None = None
    gradients: dict[str, Tensor] | None = None  # None if the output is outside of autograd
    marks: Marks = field(default_factory=dict)  # of a run in float64
    taps: Taps = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    calls: Calls = field(default_factory=dict)  # of the eager model's code, by a user's form that might be no other
    renamed: tuple[str, ...] = ()  # parameters with a gradient, whose names match none of the eager model's


Execute = Callable[[Recipe], list[Product]]  # one for each rank


@dataclass(frozen=True)
class Manner:
    """What a pass of the case involves."""

    backward: bool
    yields: bool


def execute(engine: Engine, source: Source, recipe: Recipe, device: torch.device, manner: Manner) -> Product:
    has_backward = manner.backward and engine.has_gradients and recipe.tapping is None and not recipe.no_grad
    manner = replace(manner, backward=has_backward)
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", Caveat)
        warnings.simplefilter("always", torch.jit.TracerWarning)
        model, inputs = stack.enter_context(prepared(source, recipe, device))
        stack.enter_context(_fresh_compiler())
        stack.enter_context(float32_flags(recipe.flags))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        wants_grad = any(tensor.requires_grad for tensor in Inputs.of(inputs).tensors().values())
        stack.enter_context(torch.set_grad_enabled(manner.backward or manner.yields or wants_grad))
        product = _Pass(engine, model, inputs, device, manner).product(recipe)
    caveats = dict.fromkeys(str(each.message) for each in caught if each.category is Caveat)
    baked = next((each for each in caught if each.category is torch.jit.TracerWarning), None)
    if baked and not engine.is_built_in:
        caveats[_BAKED.format(f"{Path(baked.filename).name}:{baked.lineno}")] = None
    return replace(product, caveats=tuple(caveats))


class _Pass:
    def __init__(self, engine: Engine, model: Model, given: object, device: torch.device, manner: Manner) -> None:
        self._engine, self._model, self._given, self._device, self._manner = engine, model, given, device, manner
        self._names = [name for name, tensor in ModelParts.of(model).state().items() if tensor.requires_grad]
        leaves = Inputs.of(given).map(self._leaf)
        self._leaves = {f"input.{path}": tensor for path, tensor in leaves.tensors().items() if tensor.requires_grad}
        self._inputs = leaves.map(lambda _, tensor: tensor.clone())  # the model may work in place, which a leaf forbids

    def product(self, recipe: Recipe) -> Product:
        marks, gradients, code, renamed = Marks(), None, own_code(self._model), list[str]()
        with autocast(self._device, recipe.flags.autocast):
            if recipe.tapping:
                return Product(taps=tapped(recipe.tapping, self._model, self._convert, self._briefly))
            converted = self._convert(self._model)
            models, value = [converted, self._model], self._call(converted)
            if self._manner.yields:
                trained = functools.partial(_parameters, models, self._names)
                value = take(marked(value, trained, marks) if recipe.dtype == torch.float64 else value, self._device)
        tree = flatten(gathered(value))
        if self._manner.backward and _backward(tree, models):
            known = _parameters(models, self._names)
            gradients, matched = _gradients(self._leaves | known), set(map(id, known.values()))
            own = ModelParts.of(converted).state().items()
            renamed = [name for name, t in own if t.is_leaf and t.grad is not None and id(t) not in matched]
        on_cpu = {path: leaf if isinstance(leaf, str) else _plain(leaf) for path, leaf in tree.leaves.items()}
        calls = self._calls(code, converted, recipe)
        return Product(Tree(tree.layout, on_cpu), gradients, marks, calls=calls, renamed=tuple(renamed))

    def _calls(self, code: list[CodeType], converted: Model, recipe: Recipe) -> Calls:
        """In a second call, when all is compiled. Wrappers for several processes run the eager code by design."""
        form = self._engine.form
        if self._engine.is_built_in or form.processes > 1 or form.budget or recipe != Recipe(recipe.flags):
            return {}
        with autocast(self._device, recipe.flags.autocast):
            return calls_of(code, lambda: self._briefly(converted))

    def _leaf(self, _: str, tensor: Tensor) -> Tensor:
        wants_grad = tensor.requires_grad or (self._manner.backward and is_inexact(tensor))
        return tensor.detach().clone().requires_grad_(wants_grad)

    def _convert(self, model: Model) -> Model:
        """A user's conversion runs with gradients on, as it does outside of gm."""
        engine = self._engine
        with torch.set_grad_enabled(torch.is_grad_enabled() or not engine.is_built_in):
            is_hidden_run = engine.is_built_in and self._manner.yields and not yields(model)
            converted = engine.form.convert(_as_generator(model) if is_hidden_run else model, self._given)
        if not callable(converted):
            raise UsageError(
                f"`convert` of the form {engine.form.name} returned {type(converted).__name__}. It must return the "
                "converted model, even if it works in place."
            )
        return converted

    def _call(self, model: Model) -> Any:
        seed_everything()  # so that every form, every rank and the eager model draw the same
        return model(*self._inputs.args, **self._inputs.kwargs)

    def _briefly(self, model: Model) -> Any:
        """One pass, or the first step of a run."""
        return take(self._call(model), self._device, 1) if self._manner.yields else self._call(model)


def _as_generator(model: Model) -> Model:
    def steps(*args: Any, **kwargs: Any) -> Iterator[Any]:
        yield from model(*args, **kwargs)

    return steps


def _backward(tree: Tree, models: list[Model]) -> bool:
    """By `backward`, as training does: DDP and FSDP do not see `torch.autograd.grad`. False if there is no graph."""
    outputs = {path: leaf for path, leaf in tree.leaves.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
    for tensor in (tensor for model in models for tensor in ModelParts.of(model).state().values() if tensor.is_leaf):
        tensor.grad = None
    if outputs:
        torch.autograd.backward([*outputs.values()], [weighting(path, tensor) for path, tensor in outputs.items()])
    return bool(outputs)


def _parameters(models: list[Model], names: list[str]) -> dict[str, Tensor]:
    """By eager name: the converted model's, else those of the one it was made of. One that has a gradient wins."""
    found = [view for model in models for view in views(ModelParts.of(model).named_tensors(), set(names))]
    own = {name: [view[name] for view in found if name in view and view[name].is_leaf] for name in names}
    return {name: max(tensors, key=lambda tensor: tensor.grad is not None) for name, tensors in own.items() if tensors}


def _gradients(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: _plain(gathered(tensor.grad)) for name, tensor in tensors.items() if tensor.grad is not None}


def _plain(tensor: Tensor) -> Tensor:
    return dense(tensor).detach().as_subclass(Tensor).to("cpu", copy=True)


@contextlib.contextmanager
def _fresh_compiler() -> Iterator[None]:
    """After a few models of one class, or with `suppress_errors`, torch.compile would silently run the eager one."""
    dynamo: Any = sys.modules.get("torch._dynamo")
    if dynamo is None or not hasattr(dynamo, "config"):
        yield
        return
    dynamo.reset()
    with dynamo.config.patch(suppress_errors=False):
        yield
