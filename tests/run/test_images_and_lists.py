"""PIL images, long lists of floats and jagged tensors, as inputs and outputs."""

import numpy as np
import pytest
import torch
from measured import Recorded, Values
from torch import nn

import gm
from gm.compare.differences import failures
from gm.compare.outputs import split, split_tree, stored_outputs
from gm.compare.rules import Rules
from gm.environment.detect import CPU, detect_key
from gm.errors import Refusal
from gm.judge.departure import reference_failures
from gm.measure.assemble import values_golden
from gm.run.float64 import Float64
from gm.run.options import Options
from gm.run.runner import Runner
from gm.tensors.tree import flatten, itemised
from gm.workflows.accept.contents import amended

Image = pytest.importorskip("PIL.Image")
X = gm.randn(2, 3, 24, 24, seed=0)
TO_BYTES = {
    "in NumPy": lambda x: (x.permute(0, 2, 3, 1).float().numpy() * 255).round().astype("uint8"),
    "by adding a half": lambda x: x.mul(255).add_(0.5).clamp_(0, 255).permute(0, 2, 3, 1).to(torch.uint8).numpy(),
    "by rounding": lambda x: (x * 255).round().byte().permute(0, 2, 3, 1).numpy(),
}


def painter(gain=1.0, to_bytes="in NumPy"):
    layer = gm.seeded(nn.Conv2d(3, 3, 3, padding=1))
    return lambda x: [Image.fromarray(each) for each in TO_BYTES[to_bytes]((gain * layer(x) / 4 + 0.5).clamp(0, 1))]


@pytest.fixture(scope="module")
def painted():
    return Recorded(painter(), X)


def changed(images, count, levels):
    pixels = np.array(images[0])
    pixels.reshape(-1)[:count] ^= levels
    return [Image.fromarray(pixels), images[1]]


def test_an_image_may_differ_by_one_level_in_a_few_pixels(painted):
    assert painted.passes(changed(painted.value, 3, 1))
    assert not painted.passes(changed(painted.value, 1, 2)) and not painted.passes(changed(painted.value, 100, 1))
    with torch.no_grad():
        assert not painted.passes(painter(1.001)(X))


@pytest.mark.parametrize("to_bytes", TO_BYTES)
def test_the_reference_keeps_the_levels_before_their_rounding(painted, to_bytes):
    def found(gain):
        outputs = Float64(Runner(painter(gain, to_bytes), X, Options(), CPU), CPU).run().outputs
        return reference_failures(outputs, painted.golden.reference)

    assert not found(1.0) and found(1.00002)


def test_an_image_with_hidden_draws_is_refused():
    paint = painter()
    with pytest.raises(Refusal, match="no rounding"):
        Recorded(lambda x: paint(x + 0.1 * np.random.default_rng().random()), X)


def test_an_input_is_said_to_be_the_same_only_if_it_has_a_fingerprint(project):
    def declare(colour, gain):
        project.cases(
            f"""
            import numpy, PIL.Image, types

            @gm.case
            def image():
                return lambda image: torch.tensor(numpy.array(image)) / 255, PIL.Image.new("RGB", (4, 4), {colour!r})

            @gm.case
            def settings():
                return lambda x, options: x * options.gain, (gm.randn(8), types.SimpleNamespace(gain={gain}))
            """
        )

    declare("red", 1)
    project.record()
    declare("blue", 2)
    image, settings = project.gm("verify", "--json").expect(1).results
    assert (image["cause"], image["where"]) == ("inputs", "input.0")
    assert "has no fingerprint differs (input.1)" in settings["diagnosis"]["summary"]


def test_a_long_list_of_floats_is_one_output():
    losses = [float(value) / 3 for value in gm.rand(2_000) + 1]
    recorded = Values({"losses": losses})
    assert [output.path for output in recorded.golden.record.outputs] == ["losses"]
    assert stored_outputs(recorded.golden).value() == {"losses": losses}
    assert recorded.passes({"losses": [loss * (1 + 1e-6) for loss in losses]})
    assert not recorded.passes({"losses": [*losses[:-1], losses[-1] * 1.001]})
    assert "losses.7" in split({"losses": losses}, Rules.parse(tolerance={"losses.7": 0})).by_path


def test_a_golden_that_holds_such_a_list_by_item_still_passes():
    losses = (gm.rand(40) + 1).tolist()
    by_item = split_tree(itemised(flatten(losses), {"output"}), Rules())
    old, _ = values_golden(detect_key(CPU, "fp32"), by_item, ())
    assert len(old.record.outputs) == 40 and not failures(split(losses, Rules()), old, "fp32")
    assert [found.path for found in failures(split([*losses[:-1], 9.0], Rules()), old, "fp32")] == ["39"]
    assert not failures(by_item, Values(losses).golden, "fp32")
    assert amended(old, Values(losses).golden).record == old.record


@pytest.mark.skipif(not hasattr(torch, "jagged"), reason="this torch has no jagged layout")
@pytest.mark.parametrize("layout", ["jagged", "strided"])
def test_nested_tensors_are_inputs(layout):
    x = torch.nested.nested_tensor([gm.randn(3, 8), gm.randn(5, 8)], layout=getattr(torch, layout))
    recorded = Recorded(gm.seeded(nn.Linear(8, 4)), x)
    assert recorded.golden.reference and not recorded.record.unavailable
    assert not recorded.passes([part * 1.001 for part in recorded.value.unbind()])
