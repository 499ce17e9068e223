"""Results explain themselves."""

from typing import get_args

import msgspec
import pytest

from gm.errors import Waiver
from gm.key import UNKNOWN, Key
from gm.report.text import headline, tally
from gm.report.words import CAUSES
from gm.result import Obstacle, Result
from gm.schema import Cause

CPU = Key(backend="cpu", arch="x86_64", torch="2.14.1", precision="fp32")
GPU = Key(backend="cuda", arch="sm_90", torch="2.14.1", precision="fp32")
IMPORTED = Key(backend=UNKNOWN, arch=UNKNOWN, torch="", precision="fp32")


def passed(key=CPU, golden=CPU, **more):
    match = "exact" if key == golden else "fallback"
    return Result(case="net", precision=key.precision, status="pass", match=match, key=key, golden_key=golden, **more)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (passed(), "net: agrees with this environment's golden"),
        (passed(GPU, weights="bf16"), "net (bf16 weights): agrees with the golden from cpu x86_64, torch 2.14.1"),
        (passed(GPU.at("fp16")), "net (fp16 autocast): agrees with the golden from cpu x86_64, torch 2.14.1, fp32"),
        (passed(GPU.at("tf32"), IMPORTED), "net (tf32): agrees with the imported golden"),
        (passed(GPU, form="alone"), "net (alone): agrees with itself"),
    ],
)
def test_a_pass_says_what_it_agrees_with(result, expected):
    assert headline(result) == expected


def test_the_tally_counts_the_goldens_of_other_environments():
    failed = msgspec.structs.replace(passed(GPU), status="fail")
    results = [passed(), passed(CPU.at("bf16")), passed(GPU), passed(GPU, IMPORTED), failed]
    assert tally(results) == "4 passed (2 against goldens of other environments), 1 failed"


def test_every_cause_has_a_phrase_that_starts_with_its_word():
    assert CAUSES.keys() == {word for kind in (Cause, Waiver, Obstacle) for word in get_args(kind)}
    assert all(phrase.startswith(f"{word} ") for word, phrase in CAUSES.items())
