import inspect
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gm
from gm.compare import fast_path, kernel

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]
EXACT = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
values = st.one_of(
    st.floats(-100, 100), st.floats(width=32), st.sampled_from([0.0, math.inf, -math.inf, math.nan, 3e38, 2e19, 1e-42])
)
tolerances = st.one_of(st.none(), st.tuples(*[st.sampled_from([0.0, 1e-42, 1e-25, 1e-14, 1e-6, 1e-3, 0.5, 2.0])] * 2))
# Around the limit, as multiples of it, where a fast path would go wrong first.
offsets = st.sampled_from([0.0, 0.0, 0.5, 0.998, 0.9999999, 1.0, -1.0, 1.0000001, 1.002, 50.0, math.nan])


def verdict(check, *arguments, **options):
    try:
        check(*arguments, **options)
    except AssertionError:
        return False
    return True


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < (2, 0), reason="torch 1 compares in float64, and gm follows torch 2")
@settings(max_examples=1_500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(values, offsets), max_size=6), st.sampled_from(FLOATS + EXACT), tolerances, st.booleans())
def test_the_same_verdict_as_torch(pairs, dtype, tolerance, equal_nan):
    rtol, atol = tolerance or (1.3e-6, 1e-5)
    expected, offset = torch.tensor(pairs, dtype=torch.float64).view(-1, 2).unbind(1)
    actual = expected + offset * (atol + rtol * expected.abs()).nan_to_num(1.0, 1.0)
    if dtype in EXACT:
        actual, expected = (side.nan_to_num().clamp(0, 100) for side in (actual, expected))
    actual, expected = actual.to(dtype), expected.to(dtype)
    options = {"equal_nan": equal_nan} | ({"rtol": rtol, "atol": atol} if tolerance else {})
    wanted = verdict(torch.testing.assert_close, actual, expected, **options)
    assert verdict(gm.assert_close, actual, expected, **options) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("layout", [lambda t: t, lambda t: t.permute(2, 0, 1), lambda t: t[None, :, ::2]])
def test_one_bad_element_is_found_in_any_piece(monkeypatch, layout):
    monkeypatch.setattr(fast_path, "_CPU_BYTES", 64)
    monkeypatch.setattr(kernel, "_EXACT_PIECE", 5)
    expected = layout(gm.rand(3, 7, 5))
    for index in torch.ones_like(expected).nonzero().tolist():
        actual = expected + 1e-6
        gm.assert_close(actual, expected)
        actual[tuple(index)] += 1e-3
        with pytest.raises(gm.Mismatch) as failure:
            gm.assert_close(actual, expected)
        assert f"worst at {index}" in str(failure.value)


@pytest.mark.parametrize(
    ("actual", "expected", "atol"),
    [(2.1e19, 2e19, 1e-5), (1e-24, 0.0, 1e-25), (math.inf, 1.0, math.inf), (math.nan, 1.0, 1e-5)],
    ids=["a square overflows", "a square underflows", "infinity", "NaN"],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_screens_pass_nothing_at_the_ends_of_the_range(device, actual, expected, atol):
    for at in (0, 500, 1_000):
        pair = torch.ones(2, 1_001, device=device)
        pair[:, at] = torch.tensor([actual, expected])
        assert not verdict(gm.assert_close, *pair, rtol=1e-6, atol=atol)


def test_every_failing_output_is_listed():
    with pytest.raises(gm.Mismatch) as failure:
        gm.assert_close({"a": torch.ones(2), "b": [1, "x"]}, {"a": torch.zeros(2), "b": [1, "y"]}, rtol=0, atol=0.5)
    assert (
        "a: 2 of 2 values off" in str(failure.value)
        and "2x your tolerance" in str(failure.value)
        and 'b.1 is "x"' in str(failure.value)
    )


def test_one_tolerance_alone_is_refused():
    with pytest.raises(ValueError, match="both"):
        gm.assert_close(1.0, 1.0, rtol=0.1)


def test_it_takes_every_keyword_of_torchs():
    own, theirs = (set(inspect.signature(each).parameters) for each in (gm.assert_close, torch.testing.assert_close))
    assert theirs <= own


@pytest.mark.parametrize(
    ("actual", "keyword", "fails_if"),
    [
        (torch.eye(2).double(), "check_dtype", True),
        (torch.eye(2).bfloat16() * 1.01, "check_dtype", True),
        (torch.eye(2).T, "check_stride", True),
        (torch.eye(2).to_sparse(), "check_layout", True),
        (torch.nn.Parameter(torch.eye(2)), "allow_subclasses", False),
    ],
)
def test_a_keyword_switches_its_check(actual, keyword, fails_if):
    gm.assert_close(actual, torch.eye(2), **{keyword: not fails_if})
    with pytest.raises(gm.Mismatch):
        gm.assert_close(actual, torch.eye(2), **{keyword: fails_if})


def test_other_dtypes_still_need_close_values():
    with pytest.raises(gm.Mismatch):
        gm.assert_close(torch.tensor([1, 2]), torch.tensor([1.0, 2.5]), check_dtype=False)


def test_a_message_replaces_the_text_or_is_made_of_it():
    with pytest.raises(gm.Mismatch, match=r"^layer 3$"):
        gm.assert_close(1.0, 2.0, msg="layer 3")
    with pytest.raises(gm.Mismatch, match=r"^layer 3: The values are not close"):
        gm.assert_close(1.0, 2.0, msg=lambda text: f"layer 3: {text}")


@pytest.mark.gpu
def test_devices_may_be_held_to_be_the_same():
    gm.assert_close(torch.ones(2).cuda(), torch.ones(2))
    with pytest.raises(gm.Mismatch, match="is on cuda"):
        gm.assert_close(torch.ones(2).cuda(), torch.ones(2), check_device=True)
