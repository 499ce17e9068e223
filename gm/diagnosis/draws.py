"""`random`: the model may draw, but its draws here are not those of the golden."""

from __future__ import annotations

from gm.diagnosis.investigation import Explanation, Investigation
from gm.result import Experiment


def find(investigation: Investigation) -> Explanation | None:
    runner, record, key = investigation.runner, investigation.golden.record, investigation.key
    is_elsewhere = key.backend != record.key.backend or (key.backend != "cpu" and key.arch != record.key.arch)
    place = runner.unportable or record.unportable
    if runner.draws == "portable" and record.has_torch_draws:
        summary, place = "The golden holds torch's own draws, and this run has portable ones.", runner.first_draw
    elif runner.draws == "torch" and is_elsewhere:
        place = runner.first_draw
        summary = f"The golden holds torch's own draws, which differ on this device. The first is {place}."
    elif place and is_elsewhere:
        summary = f"gm cannot make the draws of {place} portable, and they differ on this device."
    else:
        return None
    investigation.note(Experiment("draws", "fail", "not those of the golden"), "fingerprint")
    return Explanation("random", place, summary, other_draws=True)
