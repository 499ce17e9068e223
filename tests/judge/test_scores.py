"""Labels and text that leave torch, beside other results."""

import pytest
import torch
from deep_cases import verdict
from torch import nn

import gm

RESULTS = {
    "text beside a number": lambda y, x: {"text": str(y.argmax(-1).tolist()), "temperature": 0.7},
    "a label beside a number": lambda y, x: {"label": y[0].argmax().item(), "temperature": 0.7},
    "a list beside a tensor": lambda y, x: {"ids": y.argmax(-1).tolist(), "other": x * 2},
    "NumPy's labels beside a tensor": lambda y, x: {"labels": y.numpy().argmax(-1), "other": x * 2},
}


def case_of(result, *, yields=False):
    def build(change):
        layer = gm.seeded(nn.Linear(16, 40))

        @torch.no_grad()
        def run(x):
            y = layer(x) * (1.001 if change == "gain" else 1)
            if change == "logs":
                assert (y.abs() < 100).all() and y.mean().item() < 100
            return result(y, x)

        def steps(x):
            yield from (run(x + step) for step in range(3))

        return steps if yields else run, gm.randn(8, 16)

    return build


@pytest.mark.parametrize("yields", [False, True])
@pytest.mark.parametrize("name", RESULTS)
def test_their_scores_are_checked_and_logs_are_not(changed, name, yields):
    case = changed(case_of(RESULTS[name], yields=yields))
    assert verdict(case.result("gain"))[:2] == ("fail", "model")
    assert case.result("logs")["status"] == "pass"


def test_a_count_beside_tensors_leaves_numpy_free(changed):
    def build(looks_twice):
        return case_of(lambda y, x: [y.numpy(), looks_twice and x.numpy()] and {"y": y, "step": 3})(False)

    assert changed(build).result(True, "--deep")["status"] == "pass"


def test_a_late_cast_shows_in_a_run_whose_picked_rows_stay_equal(changed):
    def build(casts):
        layer, table = gm.seeded(nn.Linear(16, 40)), gm.randn(40, 16)

        def steps(x):
            for step in range(8):
                scores = layer(x).half().float() if casts and step > 3 else layer(x)
                yield (x := table[scores.argmax(-1)])

        return steps, gm.randn(4, 16)

    result = changed(build).result(True, "--deep")
    assert (*verdict(result)[:2], result["step"]) == ("fail", "precision", 4)


def test_an_error_in_a_run_is_shown_without_gms_own_signal(changed):
    def steps(x):
        yield x.reshape(3)

    case = changed(lambda _: (steps, gm.randn(4)), records=False)
    done = case.project.gm("regenerate", "--json")
    assert "is invalid for input of size 4" in done.out and "During handling" not in done.out
