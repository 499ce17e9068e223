"""The limits of a run's gaps, on lists of gaps."""

from gm.judge.gaps import step_fault, step_limits
from gm.judge.shadow import SKIPPED, Gap
from gm.schema import Accuracy, Site

BF16 = 2.0**-8


def forward(step, module, share):
    return Gap(Site(step=step, module=module, role="output"), share)


def update(step, name, share, unit=0.0):
    return Gap(Site(step=step, phase="update", role="update", name=name), share, unit)


def fault(recorded, now, then=("norm", "head", "w")):
    phases, gaps = step_limits(recorded, 0.0)
    found = step_fault(now, [Accuracy(phases=phases, gaps=gaps)], then)
    return found and (found.site.step, found.site.module or found.site.name)


def test_the_first_gap_over_its_own_limit_fails():
    recorded = [forward(0, "norm", 1e-3), forward(0, "head", 1e-7)]
    assert fault(recorded, [forward(0, "norm", 7e-3), forward(0, "head", 2e-5)]) is None
    assert fault(recorded, [forward(0, "norm", 1e-3), forward(40, "head", 1e-4), forward(41, "norm", 1)]) == (
        40,
        "head",
    )


def test_code_that_has_moved_brings_its_limit_along():
    recorded = [forward(0, "norm", 1e-3), forward(0, "head", 1e-7)]
    assert fault(recorded, [forward(0, "head", 1e-3)]) is None
    assert fault(recorded, [forward(0, "norm", 1e-3), forward(0, "new", 1e-3)]) is None


def test_a_weight_in_16_bits_may_round_and_one_in_float32_may_not():
    assert fault([update(0, "w", 0.0, BF16)], [update(3, "w", BF16, BF16)]) is None
    assert fault([update(0, "w", 0.0)], [update(3, "w", BF16, BF16)]) == (3, "w")


def test_a_weight_with_a_master_copy_may_not_fall_behind():
    assert fault([update(0, "w", BF16, BF16)], [update(2, "w", 2 * BF16, BF16), update(4, "w", 3 * BF16, BF16)]) == (
        4,
        "w",
    )


def test_skipped_steps_are_judged_only_against_a_recording_with_a_scaler():
    def skipped(count):
        return [Gap(Site.of_gradient(SKIPPED, 11), count)]

    assert [fault(skipped(4), skipped(count)) for count in (6, 8)] == [None, (11, SKIPPED)]
    assert fault([], skipped(8)) is None


def test_a_phase_that_an_earlier_golden_has_no_limit_for_is_not_judged():
    earlier = [Accuracy(phases={"backward": 1e-4})]
    assert step_fault([forward(0, "head", 1.0)], earlier, ()) is None
    assert step_fault([Gap(Site.of_gradient("w", 9), 1e-3)], earlier, ()).site.step == 9
