"""gm sets torch's flags for its passes, and leaves no trace in them."""

import subprocess
import sys

import pytest
import torch

from gm.diagnosis.switches import SWITCHES
from gm.environment.flags import STRICT, Flags, float32_flags

has_tree = pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch is older than 2.9")
# Each trial is a fork, since cuDNN's first state cannot be set again.
TWINS = """
import itertools, os, warnings
import torch
from torch import backends as b
import gm
from gm.environment.flags import Flags, float32_flags

warnings.simplefilter("ignore")
NODES = ["b", "b.cudnn", "b.mkldnn", "b.cuda.matmul", "b.cudnn.conv", "b.cudnn.rnn", "b.mkldnn.matmul", "b.mkldnn.conv"]
READS = [f"{node}.fp32_precision" for node in NODES]
READS += ["b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]
LATER = [f"{node}.fp32_precision = {value!r}" for node in NODES[:2] for value in ("ieee", "tf32", "none")]

def read(code):
    try:
        return eval(code)
    except RuntimeError:
        return "raises"

def fate(start, inside):
    reader, writer = os.pipe()
    if not os.fork():
        try:
            exec(start)
            inside()
            seen = [[read(code) for code in READS] for later in ["", *LATER] if not exec(later)]
        except BaseException as error:
            seen = [error, os.getpid()]
        os.write(writer, repr(seen).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    with open(reader) as pipe:
        return pipe.read()

def passes():
    for precision in ("fp32", "tf32"):
        with float32_flags(Flags.of(precision)):
            for _ in "12":
                for allowed in (True, False):
                    with b.cudnn.flags(allow_tf32=allowed):
                        assert (b.cudnn.conv.fp32_precision == "tf32") == allowed
            with float32_flags(Flags()):
                assert not {"tf32", "bf16"} & {read(code) for code in READS[:-3]}
            on = precision == "tf32"
            assert [read(code) for code in READS[-3:]] == [on, on, "high" if on else "highest"]
            assert [node.fp32_precision == "tf32" for node in (b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)] == [on] * 3
            b.cudnn.allow_tf32 = b.cuda.matmul.allow_tf32 = True
            assert b.cudnn.conv.fp32_precision == "tf32"
"""
STARTS = """
starts = [f"{node}.fp32_precision = {value!r}" for node in NODES for value in ("ieee", "tf32")]
starts += [f"{node}.fp32_precision = 'bf16'" for node in ("b", "b.mkldnn.matmul")]
starts += [f"{node}.allow_tf32 = {on}" for node in ("b.cudnn", "b.cuda.matmul") for on in (True, False)]
starts += ["torch.set_float32_matmul_precision('medium')", "b.cudnn.conv.fp32_precision = 'none'"]
pairs = ["; ".join(pair) for pair in itertools.permutations(starts, 2)]
for start in ["", *starts, *pairs[::29]]:
    with_gm, without = fate(start, passes), fate(start, int)
    assert with_gm == without, (start, with_gm, without)
"""


def python(script):
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_flags_are_set_and_put_back_even_if_the_model_changes_them():
    def read():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before = read()
    with float32_flags(STRICT):
        assert read() == (False, False)
        torch.backends.cuda.matmul.allow_tf32 = True
    assert read() == before
    with float32_flags(Flags.of("tf32")):
        assert read() == (True, True)
    assert read() == before


@has_tree
@pytest.mark.slow
def test_later_settings_act_as_in_a_process_without_gm():
    python(TWINS + STARTS)


@has_tree
@pytest.mark.slow
def test_a_whole_check_with_an_export_leaves_no_trace(project):
    project.net(options='forms="export"')
    project.record()
    check = f"""
from gm.cli import app
os.chdir({str(project.root)!r})
without = fate("", int)
assert not app(["verify", "--deep"], standalone_mode=False)
assert fate("", int) == without, (fate("", int), without)"""
    python(TWINS + check)


@has_tree
def test_a_switch_of_the_model_s_own_reaches_its_products():
    with float32_flags(STRICT), torch.backends.flags(fp32_precision="tf32"):
        assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"


@pytest.mark.slow
def test_each_printed_cure_runs_on_this_torch_and_does_what_its_switch_does():
    script = """
import torch
from gm.diagnosis.switches import SWITCHES

b, layer = torch.backends, torch.nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
fused, calls = torch._transformer_encoder_layer_fwd, []
torch._transformer_encoder_layer_fwd = lambda *args: calls.append(1) or fused(*args)

def state():
    calls.clear()
    with torch.no_grad():
        layer(torch.ones(1, 2, 4))
    reductions = b.cuda.matmul.allow_fp16_reduced_precision_reduction
    return bool(calls), b.cudnn.enabled, b.mkldnn.enabled, b.cuda.flash_sdp_enabled(), reductions

for switch in SWITCHES:
    if switch.name == "attention kernels" and not switch.applies(None):
        continue
    before = state()
    with switch.off():
        without = state()
    assert state() == before != without, switch.name
    exec(switch.code)
    assert state() == without, switch.name"""
    python(script)


@pytest.fixture
def frozen(monkeypatch):
    """As after `torch.backends.disable_global_flags()`, which importing torch's test utilities calls."""
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "__allow_nonbracketed_mutation_flag", False)
    with pytest.raises(RuntimeError, match="not allowed"):
        torch.backends.cudnn.enabled = True


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda switch: switch.name)
def test_a_switch_works_while_flags_are_frozen(frozen, switch):
    with switch.off():
        pass
    assert torch.backends.flags_frozen() and torch.backends.cudnn.enabled and torch.backends.mkldnn.enabled


FREEZING = """
import os
import torch.fx

torch.backends.disable_global_flags()

class Odd(nn.Linear):
    def forward(self, x):
        is_off = os.environ.get("FAULT") and torch.backends.mkldnn.enabled and x.dtype == torch.float32
        return super().forward(x) * (1.01 if is_off else 1)

@gm.case(precisions=("fp32", "bf16"), forms=gm.Form("trace", lambda model, _: torch.fx.symbolic_trace(model)))
def net():
    return gm.seeded(nn.Sequential(Odd(4, 4))).eval(), gm.randn(8, 4)
"""


@pytest.mark.slow
def test_checks_forms_and_scripts_work_while_flags_are_frozen(frozen, project, monkeypatch):
    project.cases(FREEZING)
    project.record()
    assert {result["status"] for result in project.gm("verify", "--deep", "--json").results} == {"pass"}
    monkeypatch.setenv("FAULT", "1")
    assert "mkldnn.enabled = False" in project.gm("diagnose", "net", "--precision", "fp32", "--repro", "shown").text
    (script,) = project.root.glob("shown/**/repro.py")
    shown = project.run(sys.executable, script)
    assert "without oneDNN" in shown.out and shown.out.endswith("agrees\n"), shown.text
