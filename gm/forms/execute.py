"""Converting one fresh model, and making one pass of the result."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Generator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from gm.cases.build import seed_everything
from gm.compare.parameters import Weight
from gm.environment.flags import autocast, float32_flags
from gm.errors import UsageError
from gm.forms.builtin.wrapping import yields
from gm.forms.calls import Calls, calls_of, own_code
from gm.forms.engine import Caveat, Engine
from gm.forms.localise.taps import Taps, tapped
from gm.forms.naming import parameters_of
from gm.forms.source import Conditions, Model, Source, prepared
from gm.forms.steps.weights import FirstGradients, FormWeights, take
from gm.remedies import formula_stood_in
from gm.run.backward import weighting
from gm.run.blame import theirs
from gm.run.compiler import fresh_compiler
from gm.run.gathering import gathered
from gm.run.inputs import Inputs
from gm.run.kernels.declared import routed
from gm.run.kernels.routing import Kernels
from gm.run.model_parts import ModelParts
from gm.run.other_values import with_other_values
from gm.run.steps.drive import StepEnd, steps_of
from gm.run.steps.hold import Hold
from gm.run.steps.progress import FirstSteps
from gm.run.steps.weights import Weights
from gm.run.trace.prints import Prints
from gm.tensors.kinds import dense, is_inexact
from gm.tensors.tree import Tree, flatten

_BAKED = "The trace keeps a value or a branch of these inputs, at {}. It may be wrong for others than gm has tried."


@dataclass(frozen=True)
class Product:
    """What one process made of a form, on the CPU. A pass for taps gives nothing else."""

    tree: Tree | None = None
    gradients: dict[str, Tensor] | None = None  # None if the output is outside of autograd
    prints: Prints | None = None  # of a run
    weights: dict[str, Weight] = field(default_factory=dict)  # that the gradients are of, if one process has them
    taps: Taps = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    calls: Calls = field(default_factory=dict)  # of the eager model's code, by a user's form that might be no other
    first: Product | None = None  # if this is of a second call


Execute = Callable[[Conditions], list[Product]]  # one for each rank


@dataclass(frozen=True)
class Mode:
    """What a pass of the case involves."""

    backward: bool
    step_end: StepEnd | None


def execute(engine: Engine, source: Source, conditions: Conditions, device: torch.device, mode: Mode) -> Product:
    has_backward = mode.backward and engine.has_gradients and not conditions.tapping and not conditions.no_grad
    mode = replace(mode, backward=has_backward)
    with contextlib.ExitStack() as stack:
        caught = stack.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", Caveat)
        warnings.simplefilter("always", torch.jit.TracerWarning)
        model, inputs = stack.enter_context(prepared(source, conditions, device))
        stack.enter_context(fresh_compiler())
        stack.enter_context(float32_flags(conditions.flags))
        stack.enter_context(routed((kernels := Kernels(device.type)).router(device.type)))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        wants_grad = any(tensor.requires_grad for tensor in Inputs.of(inputs).tensors().values())
        stack.enter_context(torch.set_grad_enabled(mode.backward or bool(mode.step_end) or wants_grad))
        product = _Pass(engine, model, inputs, device, mode).product(conditions)
    caveats = dict.fromkeys(str(each.message) for each in caught if each.category is Caveat)
    caveats |= dict.fromkeys(formula_stood_in(*each) for each in kernels.stood_in.items())
    baked = next((each for each in caught if each.category is torch.jit.TracerWarning), None)
    if baked and not engine.is_built_in:
        caveats[_BAKED.format(f"{Path(baked.filename).name}:{baked.lineno}")] = None
    return replace(
        product, caveats=tuple(caveats), first=product.first and replace(product.first, caveats=tuple(caveats))
    )


class _Pass:
    def __init__(self, engine: Engine, model: Model, given: object, device: torch.device, mode: Mode) -> None:
        self._engine, self._model, self._given, self._device, self._mode = engine, model, given, device, mode
        self._shapes = {name: t.shape for name, t in ModelParts.of(model).state().items() if t.requires_grad}
        self._use(Inputs.of(given))

    def product(self, conditions: Conditions) -> Product:
        code, second = (
            own_code(self._model),
            with_other_values(Inputs.of(self._given)) if conditions.is_second else None,
        )
        with autocast(self._device, conditions.flags.autocast):
            if second and conditions.tapping:
                self._use(second)
            if conditions.tapping:
                return Product(taps=tapped(conditions.tapping, self._model, self._convert, self._briefly))
            converted = self._convert(self._model)
        if self._engine.form.budget and self._mode.backward and not self._is_trainable(converted):
            self._mode = replace(self._mode, backward=False)
            self._use(Inputs.of(self._given))
            torch.set_grad_enabled(bool(self._leaves))  # until `execute` ends
        first = self._once(converted, conditions)
        if second:
            self._use(second)
            found = self._once(converted, conditions)
            self._use(Inputs.of(self._given))
        first = replace(first, calls=self._calls(code, converted, replace(conditions, is_second=False)))
        return replace(found, first=first) if second else first

    def _is_trainable(self, converted: Model) -> bool:
        """A form that has quantised weights away is for inference, and its kernels may have no backward pass."""
        own = (each for each in ModelParts.of(converted).state().values() if each.requires_grad)
        return sum(map(Tensor.numel, own)) * self._engine.form.processes >= sum(map(math.prod, self._shapes.values()))

    def _use(self, inputs: Inputs) -> None:
        leaves = inputs.map(self._leaf)
        self._leaves = {f"input.{path}": tensor for path, tensor in leaves.tensors().items() if tensor.requires_grad}
        self._inputs = leaves.map(lambda _, tensor: tensor.clone())  # the model may work in place, which a leaf forbids

    def _once(self, converted: Model, conditions: Conditions) -> Product:
        models, prints, gradients, weights = [converted, self._model], None, None, dict[str, Weight]()
        with autocast(self._device, conditions.flags.autocast):
            if end := self._mode.step_end:
                held, first = [Hold(conditions.held)] if conditions.held else [], FirstGradients()
                followers = [*held, *[first] * conditions.keeps_gradients]
                value, prints = take(
                    end, lambda: self._call(converted), self._device, FormWeights(models, self._shapes), followers
                )
                gradients = first.kept or None
            else:
                value = self._call(converted)
        tree = flatten(gathered(value))
        if self._mode.backward and _backward(tree, models):
            known = self._trained(converted)
            gradients = _gradients(self._leaves | known)
            if self._engine.form.processes == 1:
                weights = {name: Weight(_plain(t)) for name, t in known.items()}
            _forget_gradients(models)  # a shard is out of reach once the next call has begun
        on_cpu = {path: leaf if isinstance(leaf, str) else _plain(leaf) for path, leaf in tree.leaves.items()}
        return Product(Tree(tree.layout, on_cpu), gradients, prints, weights)

    def _trained(self, converted: Model) -> dict[str, Tensor]:
        """The parameters with a gradient, by eager name. If some are missing, also the form's others by their own."""
        known = {n: t for n, t in parameters_of([converted, self._model], self._shapes).items() if t.grad is not None}
        matched, own = set(map(id, known.values())), ModelParts.of(converted).state().items()
        others = {name: t for name, t in own if t.is_leaf and t.grad is not None and id(t) not in matched}
        return (
            known if len(known) == len(self._shapes) else {n + "'" * (n in known): t for n, t in others.items()} | known
        )

    def _calls(self, code: list[CodeType], converted: Model, conditions: Conditions) -> Calls:
        """In a second call, when all is compiled. Wrappers for several processes run the eager code by design."""
        form = self._engine.form
        if self._engine.is_built_in or form.processes > 1 or form.budget or conditions != Conditions(conditions.flags):
            return {}
        with autocast(self._device, conditions.flags.autocast):
            return calls_of(code, lambda: self._briefly(converted))

    def _leaf(self, _: str, tensor: Tensor) -> Tensor:
        wants_grad = tensor.requires_grad or (self._mode.backward and is_inexact(tensor))
        return tensor.detach().clone().requires_grad_(wants_grad)

    def _convert(self, model: Model) -> Model:
        """A user's conversion runs with gradients on, as it does outside of gm."""
        engine = self._engine
        with torch.set_grad_enabled(torch.is_grad_enabled() or not engine.is_built_in):
            is_hidden_run = engine.is_built_in and self._mode.step_end and not yields(model)
            converted = engine.form.convert(_as_generator(model) if is_hidden_run else model, self._given)
        if not callable(converted):
            raise UsageError(
                f"`convert` of the form {engine.form.name} returned {type(converted).__name__}. It must return the "
                "converted model, even if it works in place."
            )
        return converted

    def _call(self, model: Model) -> Any:
        seed_everything()  # so that every form, every rank and the eager model draw the same
        return theirs(model, *self._inputs.args, **self._inputs.kwargs)

    def _briefly(self, model: Model) -> Any:
        """One pass, or the first step of a run."""
        if (end := self._mode.step_end) is None:
            return self._call(model)
        return take(end, lambda: self._call(model), self._device, Weights(ModelParts()), [FirstSteps(1)])[0]


def _as_generator(model: Model) -> Model:
    def steps(*args: Any, **kwargs: Any) -> Generator[Any, None, Any]:
        return (yield from steps_of(model, *args, **kwargs))

    return steps


def _backward(tree: Tree, models: list[Model]) -> bool:
    """By `backward`, as training does: DDP and FSDP do not see `torch.autograd.grad`. False if there is no graph."""
    outputs = {path: leaf for path, leaf in tree.leaves.items() if isinstance(leaf, Tensor) and leaf.requires_grad}
    _forget_gradients(models)
    if outputs:
        theirs(
            torch.autograd.backward, [*outputs.values()], [weighting(path, tensor) for path, tensor in outputs.items()]
        )
    return bool(outputs)


def _forget_gradients(models: list[Model]) -> None:
    for tensor in (tensor for model in models for tensor in ModelParts.of(model).state().values() if tensor.is_leaf):
        tensor.grad = None


def _gradients(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: _plain(gathered(tensor.grad)) for name, tensor in tensors.items() if tensor.grad is not None}


def _plain(tensor: Tensor) -> Tensor:
    return dense(tensor).detach().as_subclass(Tensor).to("cpu", copy=True)
