"""What to do about a result that would make a bad golden, or a blunt one. Refusals and warnings hold this text."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Literal

from gm.errors import Waiver

NO_CANDIDATE = "No candidate was left."  # starts the warning of a failure whose result cannot be recorded
NO_ODDS = (
    "The golden lacks the odds behind the samples, so a small fault could pass. To add them, delete the case's "
    "folder in goldens/ and record it again."
)
SKETCHED = " It keeps a sketch, which sees less than the whole tensor would."  # ends a warning of bluntness
PULL = "DVC tracks a file that is not here."  # starts the last line of the error that this causes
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
}
Bluntness = Literal[
    "values", "imported", "tolerance", "format 1", "switched off", "no reference", "no copy", "noisy form", "noisy"
]
_SHARPER: dict[Bluntness, str] = {
    "values": "gm has only the values. Give it the model, as a case or with `golden.run`, for the deep checks.",
    "imported": "The baseline holds only values. `gm regenerate --supersede -m REASON` makes a measured one.",
    "tolerance": "Your `tolerance` is that wide. Remove it, and gm measures the limit.",
    "format 1": "The golden has no float64 reference yet. `gm regenerate` adds it, and needs no reason.",
    "switched off": "The deep checks, which see far smaller ones, were switched off.",
    "no reference": "There is no float64 reference: {}. Keep a case at fp32, with float32 weights, beside it.",
    "no copy": "The form could not be checked as a float32 copy ({}). Let `convert` take a model in float32 too.",
    "noisy form": "Rounding in float32 moves that part of the result, and a form cannot be run in float64.",
    "noisy": "Even in float64, last bits move that part of the result. Use gm.seeded, or return a steadier one.",
}


def remedy(word: Waiver, path: str = "output") -> str:
    """The better way, then the waiver. A tolerance names its output, as a bare one skips integers beside floats."""
    return f'{_REMEDIES[word].format(path=json.dumps(path, ensure_ascii=False))} allow=("{word}",).'


def bluntness(sees: float, why: Bluntness, detail: str = "") -> str:
    """The warning of a check that would pass a change of more than 0.1%."""
    size = "any size" if sees >= 1 else f"up to {100 * sees:.2g}%"
    return f"This check is blunt: a change of {size} in a row, column or channel could pass. " + _SHARPER[why].format(
        detail
    )


def tie(place: str) -> str:
    return f"The result differs by a tie: rounding tipped {place} the other way. The deep checks pass."


def other_branch(modules: Sequence[str]) -> str:
    first = f"The module {modules[0]}" if modules[0] else "The model"
    more = f", as do {len(modules) - 1} more," * (len(modules) > 1)
    return (
        f"{first}{more} runs code at this precision that it does not run in float64. A fault in such a branch shows "
        "only if it is larger than the module's rounding."
    )
