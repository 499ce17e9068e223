"""The setting `sketch-above-kb`: large tensors are kept as sketches, in goldens that are recorded from then on."""

from __future__ import annotations

import dataclasses
import functools

from gm.compare.comparators.sketch import Sketch
from gm.compare.rules import Sketching
from gm.config import Project
from gm.fallback import baseline_of
from gm.run.options import Options
from gm.store.format import decode_record
from gm.store.store import Store


def with_sketching(options: Options, project: Project, case: str, *, anew: bool = False) -> Options:
    """A case's options under the setting. Its outputs stay as its baseline has them, unless it is recorded `anew`."""
    if project.config.sketch_above_kb is None:
        return options

    @functools.cache
    def recorded() -> dict[str, bool]:
        store = Store(project)
        baseline = None if anew else baseline_of(store.entries(case))
        outputs = decode_record(store.read_bytes(baseline), store.show(baseline)).outputs if baseline else ()
        return {output.path: output.comparator.kind == Sketch.kind for output in outputs}

    sketching = Sketching(1000 * project.config.sketch_above_kb, recorded)
    return dataclasses.replace(options, rules=dataclasses.replace(options.rules, sketching=sketching))
