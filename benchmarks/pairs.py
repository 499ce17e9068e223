"""False alarms, planted faults and the cost of `gm.assert_same`, over pairs of models from other libraries.

    python -m benchmarks.pairs [NAME ...] [--device cuda] [--backward] [--random-weights]

Each pair is checked at fp32 and with bf16 weights: healthy, and then with the output of one layer 0.1% larger in each
block in turn. The pairs need transformers, torchvision, timm, litgpt, torchtune and peft; one that lacks its package is
skipped. The exit code is 1 after a false alarm, a fault that is not placed in its block, or an error.

transformers is one side of each pair: ViT and ResNet against timm and torchvision, Llama against litgpt and torchtune,
a LoRA adapter merged against unmerged, and distilgpt2 against a port. On a GPU, docs/reference/accuracy.md gives those
of ResNet, LoRA and a seeded distilgpt2.

The pairs agree only once their settings do. With each library's defaults, their float64 outputs differ by 4.7e-7
through ViT's `eps`, by 3.1e-5 through Llama's, and by 2.5e-4 through GPT-2's tanh form of GELU. torchtune interleaves
its rotary pairs, so its query and key weights are permuted. Merging LoRA in bf16 moves the output by 6.3e-3, which gm
takes for rounding.
"""

import argparse
import contextlib
import sys
import traceback
from collections import Counter

import torch

import gm
from benchmarks.pair_models import PAIRS, WITHOUT_DOWNLOADS
from benchmarks.timing import medians

DTYPES = {"fp32": torch.float32, "bf16 weights": torch.bfloat16}
GAIN = 1.001
ROUNDS = 3  # the fewest whose median ignores a slow one


def verdict(pair, options):
    """Whether the pair passes, and its report."""
    try:
        return True, gm.assert_same(*pair.sides(), pair.inputs, backward=options.backward)
    except gm.Mismatch as mismatch:
        return False, mismatch.report


@torch.no_grad()
def outputs(pair):
    return [side(*pair.inputs) for side in pair.sides()]


def float64_gap(pair, device):
    """The RMS difference of float64 copies, as a share of the output's RMS. It tells whose fault an alarm is."""
    actual, expected = outputs(pair.loaded(torch.float64, device))
    return float((actual - expected).norm() / expected.norm())


def cost(pair, options):
    def timed(function):
        def run():
            function()
            if torch.device(options.device).type == "cuda":
                torch.cuda.synchronize(options.device)

        return run

    seconds = medians({"gm": timed(lambda: verdict(pair, options)), "plain": timed(lambda: outputs(pair))}, ROUNDS)
    return f"{seconds['gm'] * 1e3:.0f} ms, {seconds['gm'] / seconds['plain']:.1f} plain runs of both sides"


def describe(report):
    text = f"{report.cause} at {report.where} ({report.source})"
    text += f", expected at {report.expected_where} ({report.expected_source})"
    return text + (f", exposed by {report.variation}" if report.variation else "")


@contextlib.contextmanager
def counting_errors(title, totals):
    try:
        yield
    except Exception:
        totals["errors"] += 1
        print(f"  {title}: ERROR\n{traceback.format_exc()}")


def check_healthy(pair, options, totals):
    totals["healthy"] += 1
    passed, report = verdict(pair, options)
    totals["passed"] += passed
    if passed:
        sees = "unknown" if report.sees is None else f"{report.sees:.1e}"
        print(f"  healthy: passes, sees {sees}, {cost(pair, options)}")
    else:
        print(f"  healthy: FAILS, {describe(report)}")
    return passed


def check_fault(pair, block, options, totals, *, earned):
    """Plant a fault in one block. A catch is not `earned`, and not counted, if the healthy pair did not pass."""
    totals["faults"] += 1
    layer = pair.actual.get_submodule(f"{block}.{pair.inner}")
    with layer.register_forward_hook(lambda module, inputs, output: output * GAIN):
        passed, report = verdict(pair, options)
    if passed:
        print(f"  {block}: MISSED")
        return
    placed = f"{report.where}.".startswith(f"{block}.")
    totals.update(caught=int(earned), placed=int(earned and placed), unearned=int(not earned))
    print(f"  {block}: caught, {'placed' if placed else 'MISPLACED'}, {describe(report)}")


def check_pair(title, pair, options, totals):
    print(f"{title}: float64 copies differ by {float64_gap(pair, options.device):.1e}")
    passed = False
    with counting_errors("healthy", totals):
        passed = check_healthy(pair, options, totals)
    for block in pair.blocks:
        with counting_errors(block, totals):
            check_fault(pair, block, options, totals, earned=passed)


def check_named(name, options, totals):
    try:
        pair = (WITHOUT_DOWNLOADS if options.random_weights else PAIRS)[name]()
    except ImportError as error:
        totals["skipped"] += 1
        print(f"{name}: skipped, {' '.join(str(error).split())}")
        return
    for precision, dtype in DTYPES.items():
        title = f"{name}, {precision}"
        with counting_errors(title, totals):
            check_pair(title, pair.loaded(dtype, options.device), options, totals)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PAIRS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backward", action="store_true", help="compare gradients too; plain runs stay forward only")
    parser.add_argument("--random-weights", action="store_true", help="seed distilgpt2, and download nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in PAIRS]:
        parser.error(f"no pair is named {', '.join(unknown)}. Choose from {', '.join(PAIRS)}.")
    return options


def main():
    options, totals = parse_options(), Counter()
    torch.set_num_threads(1)
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.names or PAIRS:
        with counting_errors(name, totals):
            check_named(name, options, totals)
    print(f"\nHealthy: {totals['passed']} of {totals['healthy']} pass.")
    print(f"Faults: of {totals['faults']}, {totals['caught']} caught and {totals['placed']} placed in their block.")
    if totals["unearned"]:
        print(f"Not counted as caught, since the healthy pair did not pass: {totals['unearned']}.")
    print(f"Skipped pairs: {totals['skipped']}. Errors: {totals['errors']}.")
    return int(totals["errors"] > 0 or totals["passed"] < totals["healthy"] or totals["placed"] < totals["faults"])


if __name__ == "__main__":
    sys.exit(main())
