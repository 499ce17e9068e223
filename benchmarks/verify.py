"""A passing `gm verify` of the shipped cases beside a bare script, and the passes of a recording.

python benchmarks/verify.py

The cases run at fp32, against the shipped goldens and against ones that are recorded here. If the shipped ones are of
another torch, the deep checks of the detectors are most of the difference.
"""

import inspect
import runpy
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from timing import command, medians, show

ROOT = Path(__file__).resolve().parent.parent


def bare():
    """Build and run each model, and check nothing."""
    import torch

    for path in sorted(ROOT.glob("goldens/*.py")):
        for function in runpy.run_path(str(path)).values():
            for case in getattr(function, "__dict__", {}).get("__gm_cases__", ()):
                model, inputs = case.build()
                backward = case.options.backward
                with torch.set_grad_enabled(backward or inspect.isgeneratorfunction(model)):
                    output = model(
                        *inputs if type(inputs) is tuple else [inputs.requires_grad_() if backward else inputs]
                    )
                    if inspect.isgenerator(output):
                        list(output)
                if backward:
                    output.backward(torch.ones_like(output))


def record(folder):
    from gm.config import Project
    from gm.run.runner import Runner
    from gm.store.store import Store
    from gm.workflows.accept.apply import settle
    from gm.workflows.check.suite import check_work, find_work
    from gm.workflows.request import Decision, Policy, Request

    shutil.copytree(ROOT / "goldens", folder / "goldens", ignore=lambda _, names: [n for n in names if ".py" not in n])
    (folder / ".dvc").mkdir()
    store, passes, running, own = Store(Project.at(folder)), Counter(), [], Runner._pass
    Runner._pass = lambda *given, **named: passes.update(running[-1:]) or own(*given, **named)
    work = find_work(store, ())
    request = Request(Policy("regenerate"), device="cpu")
    settle(store, check_work(store, work, request, lambda *step: running.append(step[-1]), lambda _: None), Decision())
    each = [passes[case.name] / len(case.precisions) for case in work.cases]
    print(
        f"Recording: {min(each):.1f} to {max(each):.1f} passes per precision, and at most {max(passes.values())} in all"
    )


def main():
    verify = (sys.executable, "-m", "gm", "verify", "--device", "cpu", "--precision", "fp32")
    with tempfile.TemporaryDirectory() as temporary:
        record(own := Path(temporary))
        contenders = {
            "gm verify": command(*verify, folder=ROOT),
            "gm verify --deep": command(*verify, "--deep", folder=ROOT),
            "gm verify, recorded here": command(*verify, folder=own),
            "bare script": command(sys.executable, __file__, "bare", folder=ROOT),
        }
        found = medians(contenders, 3)
    show("Ratios " + ", ".join(f"{each / found['bare script']:.2f}" for each in found.values()), found)


if __name__ == "__main__":
    bare() if sys.argv[1:] else main()
