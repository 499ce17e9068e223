"""What to do about a result that would make a bad golden. A refusal stores this text, and a failure prints it."""

from __future__ import annotations

import json

from gm.errors import Waiver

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
        "Call .eval(), pass `training=` to F.dropout, or draw outside `forward`. If it has to draw, and only on this "
        "kind of device, pass"
    ),
}


def remedy(word: Waiver, path: str = "output") -> str:
    """The better way, then the waiver. A tolerance names its output, as a bare one skips integers beside floats."""
    return f'{_REMEDIES[word].format(path=json.dumps(path, ensure_ascii=False))} allow=("{word}",).'
