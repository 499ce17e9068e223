"""What to do about a result that would make a bad golden, or a blunt one. Refusals and warnings hold this text."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Literal

from gm.errors import Waiver

NO_ODDS = (
    "The golden lacks the odds behind the samples, so a small fault could pass. To add them, delete the case's "
    "folder in goldens/ and record it again."
)
OTHER_SCORES = (
    "The same choices are now made by scores in another order or of another kind, as after a refactor. Those are not "
    "checked until you record them. If the change is meant, run `gm regenerate CASE -m REASON`."
)
NO_GAPS = "The golden does not say how each step rounded, so lost accuracy could pass. `gm regenerate` adds that."
ONLY_YIELDS = "Without a run in float64, only what the run gives is checked, and not its gradients and weights."
NO_STEPS = "The golden holds only what this training returns. `gm regenerate` adds each step's gradients and weights."
SKETCHED = " It keeps a sketch, which sees less than the whole tensor would."  # ends a warning of bluntness
_REMEDIES: dict[Waiver, str] = {
    "nonfinite": "Fix what overflows, or return only the finite part. For logits masked with -inf on purpose, pass",
    "vacuous": (
        "Use well-scaled weights (gm.seeded) and inputs, return a part that rounding does not dominate, or drop the "
        "precision. Else pass"
    ),
    "unstable": (
        "Compare it with gm.Choices, gm.Detections or gm.Unordered, return the scores behind it, or for rounded values "
        'give tolerance={{{path}: {{"rtol": 0, "atol": 1}}}}. Else pass'
    ),
    "stateful": "Call .eval(), move the update out of `forward`, or fill a cache by a first call. If it is meant, pass",
    "random": (
        "Call .eval(), pass `training=` to F.dropout, or draw from a torch.Generator of your own. If it has to draw "
        "from the global one, pass"
    ),
    "blunt": "Remove that cause, or check the case at fp32 with float32 weights. To keep a check this blunt, pass",
}
Bluntness = Literal[
    "values",
    "imported",
    "tolerance",
    "earlier format",
    "kernel",
    "formula",
    "unmeasured",
    "chosen",
    "autocast",
    "switched off",
    "no reference",
    "no copy",
    "noisy form",
    "noisy",
]
_SHARPER: dict[Bluntness, str] = {
    "values": "gm has only the values. Give it the model, as a case or with `golden.run`, for the deep checks.",
    "imported": "The baseline holds only values. `gm regenerate --supersede -m REASON` makes a measured one.",
    "tolerance": "Your `tolerance` is that wide. Remove it, and gm measures the limit.",
    "earlier format": "The golden has no float64 reference yet. `gm regenerate` adds it, and needs no reason.",
    "switched off": "The deep checks, which see far smaller ones, were switched off.",
    "no reference": "There is no float64 reference: {}. Keep a case at fp32, with float32 weights, beside it.",
    "kernel": "That is in {}, whose 16-bit code the reference does not run, and which is held only to its rounding.",
    "formula": "That is in {}, whose own rounding hides a smaller one. A case in float32 is sharper.",
    "unmeasured": "That is in {}, which the golden has not measured on this device. `gm regenerate` adds that.",
    "chosen": "The result is discrete, and gm cannot see what {} chooses it by. Let the case return that too.",
    "autocast": "The model looks at dtypes, and this device's autocast gives other ones. Record a golden for it.",
    "no copy": "The form could not be checked as a float32 copy ({}). Let `convert` take a model in float32 too.",
    "noisy form": "Rounding in float32 moves that part of the result, and a form cannot be run in float64.",
    "noisy": "Even in float64, last bits move that part of the result. Use gm.seeded, or return a steadier one.",
}
NEVER_THE_FUNCTION = (
    "an earlier gm made the stored reference by handing the model float64 tensors, with which this code computes "
    "something else. Unless that code is new, the reference never was the model's function, and `gm regenerate` with "
    "a reason replaces it"
)


def remedy(word: Waiver, path: str = "output") -> str:
    """The better way, then the waiver. A tolerance names its output, as a bare one skips integers beside floats."""
    return f'{_REMEDIES[word].format(path=json.dumps(path, ensure_ascii=False))} allow=("{word}",).'


def bluntness(sees: float, why: Bluntness, detail: str = "") -> str:
    """The warning of a check that would pass a change of more than 0.1%."""
    size = "any size" if sees >= 1 else f"up to {100 * sees:.2g}%"
    where = "a whole result" if why in ("formula", "unmeasured") else "a row, column or channel"
    return f"This check is blunt: a change of {size} in {where} could pass. {_SHARPER[why].format(detail)}"


def form_without_copy(why: str) -> str:
    return (
        f"Rounding would hide a fault of the form, and a copy with more bits could not be checked ({why}). Let "
        '`convert` take such a model too. To keep a check this blunt, pass allow=("blunt",).'
    )


def formula_stood_in(kernel: str, why: str) -> str:
    return f"The kernel {kernel} was not checked: its formula stood in, since it cannot run here ({why})."


def without_formula(kernels: Sequence[str]) -> str:
    return (
        f"Nothing independent has checked {', '.join(kernels)}, so a fault that is there already is recorded. "
        "Declare the plain torch code of each, with `gm.reference(kernel, formula)`."
    )


def lost_steps(first: int) -> str:
    return (
        f"From step {first} on, the last bits of the weights decide this run even in float64, so those steps are not "
        "checked. End it sooner, or lower its learning rate."
    )


def tie(place: str) -> str:
    return f"The result differs by a tie: rounding tipped {place} the other way. The deep checks pass."


def ranks_on_the_cpu(count: int) -> str:
    return f"The ranks ran on the CPU, as there are not {count} GPUs with NCCL."


def other_evaluations(reasons: Mapping[str, str]) -> str:
    path, reason = next(iter(reasons.items()))
    return f"{path} went unchecked: {reason}." + f" So did {len(reasons) - 1} more." * (len(reasons) > 1)
