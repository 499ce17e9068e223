"""Limits by row, column and channel, as a float64 reference has them."""

import math

import msgspec
import pytest
import torch
from calibrated import Calibrated

import gm
from gm.compare import kernel
from gm.errors import StoreError
from gm.schema import Golden
from gm.store.format import decode, encode
from gm.tensors import blocks


def moved(tensor, seed):
    """In float64, and off by up to float32's last bit."""
    return tensor.double() * (1 + 2**-23 * (2 * gm.rand(*tensor.shape, seed=100 + seed).double() - 1))


def boxes_beside_scores(seed, gain=1.0):
    y = moved(gm.randn(2_000, 32, seed=0), seed) @ moved(gm.randn(32, 84, seed=1) / 6, seed)
    return torch.cat([y[:, :4] * 300 + 320, (y[:, 4:] - 8).sigmoid() * gain], 1)


def log_spectrogram(seed, gain=1.0):
    wave = (torch.sin(torch.arange(4_000, dtype=torch.float64) * 0.3) * 9_000).round() / 32_768
    spectrum = torch.stft(
        moved(wave, seed) * gain, 256, window=moved(torch.hann_window(256), seed), return_complex=True
    )
    return (spectrum.abs() ** 2 + 1e-10).log()


def causal_scores(seed, gain=1.0):
    x = moved(gm.randn(2, 24, 16, seed=0), seed)
    return (
        (x @ x.mT * gain).masked_fill(torch.ones(24, 24).triu(1) > 0, -1e30).masked_fill(torch.eye(24) > 0, -math.inf)
    )


def mixed_vector(seed, gain=1.0):
    y = moved(gm.randn(60, 32, seed=0), seed) @ moved(gm.randn(32, seed=1), seed)
    return torch.cat([y[:48] * 1e4, y[48:] * 1e-4 * gain])


def reference(model, **options):
    return Calibrated(model(0).float(), [model(seed) for seed in (1, 2, 3)], local=True, **options)


def passes(golden, value):
    return kernel.within(value, golden.value, golden.limit.bounds[""])


@pytest.mark.parametrize("model", [boxes_beside_scores, log_spectrogram, causal_scores, mixed_vector])
def test_a_few_noisy_elements_do_not_set_the_limit_of_the_rest(model):
    golden = reference(model)
    assert all(passes(golden, model(seed)) and golden.passes(model(seed).float()) for seed in range(4, 14))
    assert not passes(golden, model(4, gain=1.001)) and not golden.passes(model(4, gain=1.001).float())


def test_limits_are_the_same_in_any_pieces(monkeypatch):
    value = gm.randn(3, 5, 7, seed=0)
    samples = [value + 1e-5 * gm.randn(3, 5, 7, seed=seed) ** 5 for seed in (1, 2, 3)]
    bound = Calibrated(value, samples, local=True).limit.bounds[""]
    whole = kernel.limits(value, bound)
    assert all((32 * (sample.double() - value).abs() <= whole * (1 + 1e-12)).all() for sample in samples)
    for size in (1, 4, 7, 20, 80):
        monkeypatch.setattr(kernel, "_EXACT_PIECE", size)
        monkeypatch.setattr(blocks, "BLOCK", size)
        assert Calibrated(value, samples, local=True).limit.bounds[""] == bound
        actual = value + 0.99 * whole
        actual[2, 3, 5] += whole[2, 3, 5]
        worst = kernel.find_worst(actual, value, bound)
        assert (worst.count, worst.index, worst.limit) == (1, (2, 3, 5), float(whole[2, 3, 5]))


@pytest.mark.parametrize(
    ("shape", "entries"), [((), []), ((0, 3), []), ((2,), [1]), ((30,), [10]), ((5_000, 3), [2_048, 3])]
)
def test_slices_are_merged(shape, entries):
    value = torch.ones(shape)
    bound = Calibrated(value, [value] * 3, local=True).limit.bounds[""]
    assert [len(line) for line in bound.slices] == entries


def test_a_slice_without_noise_has_a_floor():
    value = torch.tensor([[0.0, 1.0]]).repeat(8, 1)
    assert Calibrated(value, [value], local=True).passes(value + 1e-13)
    assert not Calibrated(value, [value], local=True).passes(value + 1e-9)
    assert Calibrated(value, [value], local=True, least=2e-9).passes(value + 1e-9)


class Largest:
    def distance(self, actual, expected):
        return float((actual["y"] - expected["y"]).abs().max())


@pytest.mark.parametrize(
    "compare", [None, gm.Unordered(), gm.Sketch(), {"ids": gm.Choices("y")}, {"y": gm.Masked("ids")}, Largest()]
)
def test_a_sample_counts_by_its_scale_and_not_if_tipped(compare):
    def atol(**options):
        golden = Calibrated(value, compare=compare, **options)
        return max(bound.atol for bound in golden.limit.bounds.values())

    value = {"y": gm.randn(8, 9, seed=0), "ids": gm.randn(8, 9, seed=0).argmax(1)}
    noisy = value | {"y": value["y"] + 1e-3}
    assert atol(tipped=[noisy]) == atol()
    assert atol(samples=[noisy], scale=4.0) == pytest.approx(4 * atol(samples=[noisy]), rel=0.02)


@pytest.mark.parametrize("lines", [(b"\0",), (b"\0", b""), (b"\0" * 5, b"\0")])
def test_slices_that_do_not_fit_are_damage(lines):
    golden = Calibrated(gm.randn(4, 4, seed=0), local=True)
    golden.limit.bounds[""] = msgspec.structs.replace(golden.limit.bounds[""], slices=lines)
    with pytest.raises(StoreError, match="do not fit its shape"):
        decode(encode(Golden(golden.golden.record, golden.golden.tensors)), "memory")


@pytest.mark.parametrize("mask", [1.0, -1e9])
def test_a_small_slice_whose_noise_is_low_by_luck_gets_room_but_only_so_much(mask):
    value = torch.ones(32).index_fill(0, torch.tensor(5), mask)
    value[:8] = value[:8].where(value[:8] < 0, torch.tensor(1e-3))
    noise = torch.cat([torch.full([4], 3e-7), torch.full([4], 1e-9), torch.full([24], 1e-6)]).double()
    golden = Calibrated(value, [value * (1 + noise), value * (1 - noise)], local=True)

    def passes_with(at, gain):
        return passes(golden, value * torch.ones(32).double().index_fill(0, torch.tensor(at), 1 + gain))

    assert passes_with(0, 2.5e-5) and not passes_with(0, 5e-5)
    assert passes_with(4, 8e-6) and not passes_with(4, 1.5e-5)
