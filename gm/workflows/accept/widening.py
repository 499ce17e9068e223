"""The limits that a new golden would loosen, which a reviewer must see."""

from __future__ import annotations

from dataclasses import dataclass

from gm.names import output_name
from gm.schema import Golden, Limit

_WIDER = 1.5  # two measurements of the same noise differ by up to about this much


@dataclass(frozen=True)
class Widening:
    phrase: str  # for a list
    sentence: str  # for a warning


def widenings(old: Golden, new: Golden) -> list[Widening]:
    before, found = {output.path: output for output in old.record.outputs}, []
    for output in new.record.outputs:
        previous, name, own = before.get(output.path), output_name(output.path), output.tolerance
        if previous is not None and own is not None and previous.tolerance != own:
            text = f"{name} gets your tolerance: rtol {own.rtol:g}, atol {own.atol:g}"
            found.append(Widening(text, f"{text}."))
        for precision, limit in output.limits.items() if previous and not own else ():
            if previous and (was := previous.limits.get(precision)) and (pair := _widest(was, limit)):
                text = f"{precision} limit of {name} widens from {pair[0]:.2g} to {pair[1]:.2g}"
                found.append(Widening(f"the {text}", f"The {text}."))
    return found


def _widest(old: Limit, new: Limit) -> tuple[float, float] | None:
    pairs = [(old.bounds[field].atol, bound.atol) for field, bound in new.bounds.items() if field in old.bounds]
    pairs += [(old.shares.get(name, 0.0), share) for name, share in new.shares.items()]
    return next(((was, now) for was, now in pairs if now > _WIDER * was), None)
