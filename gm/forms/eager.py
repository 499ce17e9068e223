"""The eager model that forms are set against, prepared in the same way as theirs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from gm.cases.build import seed_everything
from gm.cases.forms import Form
from gm.environment.flags import AUTOCAST_DTYPES, STRICT
from gm.forms.engine import Engine
from gm.forms.execute import Mode, Product, execute
from gm.forms.sharp import sharp_golden
from gm.forms.source import Conditions, Source, prepared
from gm.limits import TF32_UNIT
from gm.run.compiler import eagerly
from gm.run.decisions import Decisions
from gm.run.inputs import Inputs
from gm.run.other_values import with_other_values
from gm.run.runner import Runner
from gm.schema import Golden
from gm.tensors.fingerprint import fingerprint
from gm.tensors.kinds import SIXTEEN_BITS, unit_of

_AS_IT_IS = Engine(Form("plain", lambda model, _: model))


class Eager:
    """What all forms of one model on one device share."""

    def __init__(self, runner: Runner, source: Source, device: torch.device) -> None:
        """`runner` has made its check. `device` is that of the forms, and may be the CPU where the check's is not."""
        self.source, self.options, self.device = source, runner.options, device
        self.step_end, self.is_run = runner.step_end, runner.is_run
        self.is_elsewhere = device != runner.device
        self.draws = bool(runner.draws or runner.seeds or "random" in runner.options.allow)
        self.inputs, self.weights = runner.inputs.tensors(), runner.parts.short_precision()
        state = runner.parts.state()
        self.shapes = {name: tensor.shape for name, tensor in state.items()}
        self.modules = runner.parts.modules().keys() - {""}
        self.owners = dict.fromkeys(state) | runner.parts.owners()
        is_short = any(tensor.dtype in SIXTEEN_BITS for tensor in (*state.values(), *self.inputs.values()))
        self.in_float32 = Conditions(STRICT, torch.float32 if is_short else None)
        self.product = functools.cache(self._product)
        self.can_tip = functools.cache(self._can_tip)
        self._sharp: dict[tuple[int, bool], Golden] = {}

    def unit(self, conditions: Conditions) -> float | None:
        """The size of one rounding under these conditions, if that is coarser than float32's."""
        weights = AUTOCAST_DTYPES[self.weights] if self.weights and conditions.dtype is None else None
        units = [unit_of(dtype) for dtype in (conditions.flags.autocast, weights) if dtype]
        return max(units, default=TF32_UNIT if conditions.flags != STRICT else None)

    @contextlib.contextmanager
    def runner(self, conditions: Conditions, *, gradients: bool) -> Iterator[Runner]:
        """For probes. It has torch's own draws from the same seed, as a form does."""
        options = self.options if gradients else self.options.without_gradients()
        with prepared(self.source, conditions, self.device) as (model, inputs):
            seed_everything()
            if conditions.is_second:
                other = with_other_values(Inputs.of(inputs))
                inputs = other.kwargs or other.args
            runner = Runner(model, inputs, options, self.device)
            runner.draws = "torch" if self.draws else None
            with eagerly():
                runner.run(conditions.flags)  # which tells it what a pass changes
            yield runner

    def sharp(self, reference: Golden | None, *, gradients: bool) -> Golden:
        if (id(reference), gradients) not in self._sharp:
            with self.runner(self.in_float32, gradients=gradients) as runner:
                self._sharp[id(reference), gradients] = sharp_golden(runner, reference)
        return self._sharp[id(reference), gradients]

    def is_all_that_ran(self, product: Product, conditions: Conditions) -> bool:
        """Whether a form has called the eager model's code as often as that does, with the very same result."""
        if not product.calls:
            return False
        own = self._product(conditions, Engine.of(_AS_IT_IS.form))
        return own.calls == product.calls and _fingerprints(own) == _fingerprints(product)

    def _can_tip(self, conditions: Conditions) -> bool:
        """Whether the model takes a decision that moves its values."""
        with self.runner(conditions, gradients=False) as runner:
            runner.again(conditions.flags, within=[decisions := Decisions()])
        return decisions.can_move_values

    def _product(self, conditions: Conditions, engine: Engine = _AS_IT_IS) -> Product:
        with eagerly():
            return execute(engine, self.source, conditions, self.device, Mode(self.options.backward, self.step_end))


def _fingerprints(product: Product) -> list[object]:
    leaves = (*(product.tree.leaves.values() if product.tree else ()), *(product.gradients or {}).values())
    return [leaf if isinstance(leaf, str) else fingerprint(leaf).tolist() for leaf in leaves]
