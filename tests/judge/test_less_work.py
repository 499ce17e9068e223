"""The work that a check leaves out loses no fault."""

import ctypes
import itertools
from collections import Counter

import pytest
import torch
from deep_cases import sums_16_bits_soundly, verdict
from torch import nn
from torch.nn import functional as F

import gm
from gm.compare.differences import are_identical
from gm.environment.detect import CPU, detect_key
from gm.environment.flags import STRICT, Flags
from gm.errors import Refusal
from gm.judge.errors import Errors, error_of, fetched
from gm.judge.passes import Passes
from gm.measure.golden import Measurement
from gm.run.options import Options
from gm.run.runner import Runner
from gm.tensors.fingerprint import fingerprint, fingerprint_each
from gm.tensors.kinds import checksum_of

CALLS = 20
LIBRARY = torch.library.Library("gm_less_work", "DEF")
LIBRARY.define("product(Tensor x, Tensor weight, Tensor gain) -> Tensor")
LIBRARY.impl(
    "product",
    lambda x, weight, gain: F.linear(x, weight) * (1 if x.dtype == torch.float64 else 1 + int(gain) / 100),
    "CompositeExplicitAutograd",
)


class Layer(nn.Linear):
    def forward(self, x, gain):
        return torch.ops.gm_less_work.product(x, self.weight, torch.tensor(gain))


def passes_of(model, inputs):
    runner = Runner(model, inputs, Options(), CPU)
    runner.run(STRICT)
    return Passes(runner, CPU)


def digest_of(function):
    layer = gm.seeded(nn.Linear(16, 16)).bfloat16()
    return passes_of(lambda x: function(layer(x)), gm.randn(4, 16, seed=1).bfloat16()).digest(STRICT)


@sums_16_bits_soundly
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_is_wrong_in_one_call_is_named(dtype):
    layer, rows = gm.seeded(Layer(64, 64)).to(dtype), gm.randn(CALLS, 1, 64).to(dtype)

    def faults(wrong):
        passes = passes_of(lambda rows: [layer(row, 3 * (at == wrong)) for at, row in enumerate(rows)], rows)
        passes.expect_examination(STRICT)
        return [fault.operator for fault in passes.examination(STRICT).operators]

    assert faults(None) == []
    assert [faults(wrong) for wrong in (0, 1, 6, CALLS - 1)] == [["gm_less_work.product"]] * 4


def test_small_errors_spare_a_pass_and_large_ones_are_traced_to_their_module():
    def examined(middle):
        model = gm.seeded(nn.Sequential(nn.Linear(64, 64), nn.Identity(), nn.Linear(64, 64)))
        model[1].forward = middle
        passes = passes_of(model, gm.randn(8, 64))
        passes.expect_examination(STRICT)
        errors = passes.examination(STRICT).modules.errors
        return passes.runner.passes, [name for name, error in errors.items() if error.rms > 1e-5]

    assert examined(torch.tanh) == (3, [])
    assert examined(lambda x: x + 4_096 - 4_096) == (4, ["1"])


@pytest.mark.parametrize(("offset", "counts"), [(400, (3, 4)), (4_096, (4, 4))])
def test_a_check_spares_that_pass_if_no_limit_can_fail(offset, counts):
    passes = passes_of(lambda x: x + offset - offset, gm.randn(64, 64, seed=0) * 0.6)
    passes.expect_examination(STRICT)
    passes.float64(STRICT).run()
    passes.screening(STRICT)
    screened = passes.runner.passes
    passes.examination(STRICT)
    assert (screened, passes.runner.passes) == counts


def test_errors_are_the_same_when_they_are_measured_together():
    exact = [
        gm.randn(*shape, seed=seed).double() for seed, shape in enumerate([(3, 50), (3, 50), (), (9_000,), (70_000,)])
    ]
    exact[1][0, :9] = -1e9
    real, errors = [each.bfloat16() for each in exact], Errors()
    numbers = [errors.add(*pair) for pair in zip(real, exact, strict=True)]
    together, alone = errors.fetch(), fetched([error_of(*pair) for pair in zip(real, exact, strict=True)])
    for number, own in zip(numbers, alone, strict=True):
        assert (together[number].rms, together[number].worst) == pytest.approx((own.rms, own.worst))


def test_weights_that_stay_widened_give_the_float64_result():
    layer, x = gm.seeded(nn.Linear(32, 32)), gm.randn(2, 32)
    (output,) = passes_of(lambda x: layer(layer(layer(x)) @ layer.weight), x).float64(STRICT).run().outputs
    wide = layer.double()
    assert torch.allclose(output.fields[""], wide(wide(wide(x.double())) @ wide.weight), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda y: y * 1.0, lambda y: y * 1.0001),  # no bit changes
        (lambda y: y * y.new_tensor(1.0), lambda y: y * y.new_tensor(1.001)),
        (lambda y: y[0].argmax() * 0, lambda y: y[1].argmax() * 0),
        (lambda y: (y - y.exp()).sum() * 0, lambda y: (lambda z: z - y)(y.exp()).sum() * 0),
        (lambda y: len(y.float()[0].tolist()), lambda y: len(y.float()[1].tolist())),
    ],
)
def test_a_digest_tells_computations_with_one_result_apart(first, second):
    assert digest_of(first) == digest_of(first) != digest_of(second)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("gain", [2, -1])
def test_a_checksum_shows_a_gain_that_moves_only_the_highest_bits(dtype, gain):
    values = gm.randn(64, 64).to(dtype)
    assert checksum_of(values) == checksum_of(values.clone()) != checksum_of(values * gain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.complex64])
def test_a_copy_of_a_view_has_its_checksum(dtype):
    values = gm.randn(6, 7).relu().to(dtype)
    views = values.T, values[1], values[:, 2], values[1:5, 1::2].T, values[1, 2], values[1:2, 3]
    for view in (*views, values[:, :0], values[1].expand(3, 7)):
        assert checksum_of(view) == checksum_of(view.clone())


def test_doubled_weights_fail_though_no_token_changes(changed):
    def build(gain):
        model = gm.seeded(nn.Linear(32, 16, bias=False))
        model.weight.data.mul_(gain or 1)
        return lambda x: model(x).argmax(-1), gm.randn(32, 32)

    assert changed(build).result(2)["status"] == "fail"


def test_a_digest_does_not_depend_on_what_memory_held():
    assert len({digest_of(lambda y: torch.cat([y, torch.empty_like(y)])[:4]) for _ in range(3)}) == 1


def test_a_pass_with_tensors_that_gm_cannot_sum_has_no_digest():
    assert digest_of(lambda y: y.float().to_sparse().to_dense()) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_recorded_computation_needs_no_deep_check_and_any_other_does(changed, dtype):
    def build(gain):
        model = gm.seeded(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 8))).to(dtype)
        return lambda x: (model(x) * (gain or 1.0)).argmax(-1), gm.randn(32, 16).to(dtype)

    case = changed(build)
    same, asked = case.result(False), case.result(False, "--deep")
    assert (same["status"], same["checks"], same["sees"]) == ("pass", ["output"], asked["sees"])
    assert asked["checks"] == ["output", "reference", "operators"]
    assert verdict(case.result(1.0005))[:2] == ("fail", "model")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_repeated_convolution_keeps_its_dtype_and_strides_beside_twins(dtype):
    conv = gm.seeded(nn.Conv2d(8, 8, 3, padding=1)).to(dtype, memory_format=torch.channels_last)

    def twice(x):
        y = conv(conv(x))
        assert y.dtype == dtype and y.is_contiguous(memory_format=torch.channels_last)
        return y

    assert not passes_of(twice, gm.randn(2, 8, 5, 5).to(dtype)).float64(STRICT).run().unseen


class Rough(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.offset = offset

    def forward(self, x):
        return x + self.offset - self.offset


def test_a_doubted_module_gets_the_error_of_a_pass_in_which_all_are_exact():
    def errors(is_piled_up_first):
        layers = nn.Linear(64, 64), Rough(4_096), nn.ReLU(inplace=True), nn.Linear(64, 64), Rough(512), nn.Softmax(-1)
        passes = passes_of(gm.seeded(nn.Sequential(nn.Linear(64, 64), nn.Tanh(), *layers)), gm.randn(8, 64, seed=0))
        if is_piled_up_first:
            passes.expect_examination(STRICT)
        return passes.examination(STRICT).modules

    some, every = errors(True), errors(False)
    assert some.doubted() == every.doubted() == {"3", "6"}
    assert some.limits("fp32") == every.limits("fp32")


def recorded_passes(model, x):
    """The golden of a model, and the kinds of pass that it took."""
    runner = Runner(model, x, Options(), CPU)
    passes, kinds, start = Passes(runner, CPU), Counter(), runner.clock.start
    runner.clock.start = lambda kind: kinds.update([kind]) or start(kind)
    outputs = runner.run(STRICT).outputs
    return Measurement(passes, "fp32", outputs).golden(detect_key(CPU, "fp32"), outputs), dict(kinds)


@pytest.mark.parametrize(("finish", "real"), [(torch.tanh, 5), (lambda y: y.argmax(-1), 3)])
def test_a_recording_makes_two_passes_in_float64(finish, real):
    model = gm.seeded(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)))
    golden, kinds = recorded_passes(lambda x: finish(model(x)), gm.randn(256, 16, seed=0))
    assert kinds == {"float64": 2, "real": real}
    assert golden.record.modules and golden.reference.record.modules


@pytest.mark.parametrize("beside", [0, 10_000])
def test_a_rough_pass_is_no_sample_for_the_reference(changed, beside):
    """Nor is one whose rough columns are drowned by large ones."""

    def build(gain):
        layer = gm.seeded(nn.Linear(16, 16))
        return lambda x: torch.cat([layer(x) * (gain or 1.0) + 256 - 256, x * beside], 1), gm.randn(32, 16)

    assert verdict(changed(build).result(1.00001))[:2] == ("fail", "model")


def test_two_passes_that_agree_by_chance_do_not_make_a_model_repeatable():
    layer, calls = gm.seeded(nn.Linear(16, 16)), itertools.count()
    with pytest.raises(Refusal, match="Two passes from the same state differ"):
        recorded_passes(lambda x: layer(x) * (1.01 if next(calls) > 3 else 1), gm.randn(8, 16, seed=0))


@pytest.mark.parametrize("count", [7, 40_000, 600_000])
def test_fingerprints_are_the_same_when_they_are_taken_together(count):
    tensors = gm.randn(3, count, seed=0)
    tensors[1, :2] = torch.tensor([-torch.inf, torch.nan])
    alone = torch.stack([fingerprint(each, 2) for each in tensors])
    assert torch.allclose(fingerprint_each(tensors, 2), alone, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pointwise_result_has_its_real_dtype_and_strides_beside_twins(dtype):
    def forms(x):
        y, seen = x * 2, []
        others = y, y.T, y[:1], y[:, :1].expand(6, 6), y.float(), y.double(), y.sum().double(), y > 0, y.long(), 0.5
        for first, second in itertools.product(others[:6], others):
            seen += [((z := first * second).dtype, z.stride())]
        found.append(seen)
        return y

    found = []
    passes = passes_of(forms, gm.randn(6, 6, seed=0).to(dtype))
    real = found[-1]
    passes.float64(STRICT).run()
    assert found[-1] is not real and found[-1] == real


def test_a_failure_without_candidates_is_diagnosed_as_any_other(changed):
    def build(gain):
        model = gm.seeded(nn.Sequential(nn.Linear(16, 16), nn.Tanh()))
        model[1].forward = lambda x: x.tanh() * (gain or 1.0)
        return model, gm.randn(8, 16)

    case = changed(build)
    quick = case.result(1.01, "--no-candidates")
    assert (verdict(quick), quick["candidates"]) == (("fail", "model", "1"), [])
    assert not case.project.pending()
    assert verdict(full := case.result(1.01)) == verdict(quick) and full["candidates"]
    assert case.result(1.02, "--no-candidates")["status"] == "fail" and case.project.pending()


@pytest.mark.parametrize("place", ["before", "in the closure", "after", None])
def test_a_write_that_no_operator_shows_is_found_beside_an_optimizer(place):
    layer = gm.seeded(nn.Linear(8, 8))

    def train(x):
        optimizer = torch.optim.Adam(layer.parameters())
        memory = layer.weight.detach().numpy()

        def halve(at):
            memory[0] /= 2 if at == place else 1

        for _ in range(3):
            layer(x).square().mean().backward()
            halve("before")
            optimizer.step(lambda: halve("in the closure"))
            halve("after")
            yield layer(x)

    passes = passes_of(train, gm.randn(4, 8, seed=0))
    run, real = passes.float64(STRICT).run(), passes.runner.again()
    assert bool(run.unseen) == (place is not None)
    assert all(torch.allclose(leaf.float(), real.leaves()[at], atol=1e-5) for at, leaf in run.outputs.leaves().items())


def test_a_model_that_amplifies_noise_is_nudged_twice():
    layer = gm.seeded(nn.Linear(8, 8), seed=4)

    def loop(x):
        return torch.cat([x := torch.sin(layer(x) * 2.7) for _ in range(14)])

    golden, _ = recorded_passes(loop, gm.randn(1, 8, seed=4))
    assert golden.reference.record.outputs[0].limits["fp32"].bounds[""].noise.keys() == {"nudge"}


def test_a_write_without_a_version_is_blamed_on_the_module_that_makes_it(changed):
    class Pair(nn.Sequential):
        def forward(self, x):
            (y := self[0](x)).data.mul_(self.gain)
            return self[1](y)

    def build(gain):
        model = gm.seeded(Pair(nn.Linear(16, 16), nn.Linear(16, 16)))
        model.gain = gain or 0.5
        return model, gm.randn(8, 16)

    assert verdict(changed(build).result(0.505)) == ("fail", "model", "Pair")


@sums_16_bits_soundly
@pytest.mark.parametrize("layers_before", [0, 1])
def test_the_fused_encoder_layer_is_followed_under_autocast(layers_before):
    layers = *[nn.Linear(32, 32)] * layers_before, nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    passes, flags = passes_of(gm.seeded(nn.Sequential(*layers)).eval(), gm.randn(2, 6, 32, seed=0)), Flags.of("bf16")
    assert are_identical(passes.runner.again(flags), passes.survey(flags, in_full=False).outputs)
    assert passes.examination(flags).operators == []


def close_calls(finish):
    """In bf16 some of its labels are not those of float64."""
    layer = gm.seeded(nn.Linear(16, 200)).bfloat16()
    return lambda x: finish(layer(x)), gm.randn(512, 16, seed=0).bfloat16()


@sums_16_bits_soundly
@pytest.mark.parametrize(("finish", "count"), [(lambda y: y.argmax(-1), 4), (lambda y: (y.argmax(-1), y), 5)])
def test_tipped_decisions_are_replayed_once_and_only_for_floats(finish, count):
    golden, kinds = recorded_passes(*close_calls(finish))
    assert (kinds["float64"], golden.record.accuracy["fp32"].tipped) == (count, "aten.argmax")


@sums_16_bits_soundly
def test_close_calls_that_numpy_decides_are_still_refused():
    with pytest.raises(Refusal, match="changes its integers"):
        recorded_passes(*close_calls(lambda y: (y[0].argmax(), torch.from_numpy(y.float().numpy().argmax(-1)))))


@sums_16_bits_soundly
def test_a_kernel_that_is_wrong_in_one_late_step_is_named(changed):
    def build(is_wrong):
        layer = gm.seeded(Layer(64, 64)).bfloat16()

        @torch.no_grad()
        def steps(x):
            for step in range(16):
                yield (x := F.layer_norm(x + layer(x, 5 * (is_wrong and step == 13)) / 5, [64]))

        return steps, gm.randn(4, 64).bfloat16()

    result = changed(build).result()
    assert (result["cause"], result["operator"], result["step"]) == ("backend", "gm_less_work.product", 13)


@sums_16_bits_soundly
def test_a_run_is_not_as_recorded_if_its_last_step_leaves_other_weights(changed):
    def build(wipes):
        layer = gm.seeded(nn.Linear(16, 16)).bfloat16()

        def train(batches):
            optimizer = torch.optim.SGD(layer.parameters(), 0.1)
            for step, x in enumerate(batches, 1):
                optimizer.zero_grad()
                (loss := layer(x).square().mean()).backward()
                optimizer.step()
                if wipes and step == len(batches):
                    ctypes.memset(layer.weight.data_ptr(), 0, 32)
                yield loss

        return train, gm.randn(3, 4, 16).bfloat16()

    case = changed(build)
    assert case.result(False)["checks"] == ["output"]
    assert case.result()["status"] == "fail"


LIBRARY.define("counted(Tensor x, bool shows) -> Tensor")
LIBRARY.impl("counted", lambda x, shows: x + shows * next(_COUNT), "CompositeExplicitAutograd")
_COUNT = itertools.count()


@pytest.mark.parametrize(("shows", "count"), [(False, 2), (True, 3)])
def test_a_pass_that_calls_an_operator_twice_stands_for_a_plain_one_only_if_it_gives_the_same(shows, count):
    runner = Runner(lambda x: torch.ops.gm_less_work.counted(x, shows), gm.randn(8), Options(), CPU)
    Passes(runner, CPU).with_draws(runner.run(STRICT), "portable")
    assert runner.passes == count
