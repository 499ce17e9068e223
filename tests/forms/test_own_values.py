"""Gradients that the user's own code computed, against a case's golden."""

import sys

import pytest

import gm

CASE = """
class Loss(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.down(self.up(x).tanh()).square().mean()

@gm.case(backward=True)
def loss():
    return gm.seeded(Loss()), gm.randn(8, 8, seed=0)
"""
RANKS = """
import sys
import pytest, torch, gm
from torch import distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

sys.path.append("goldens")
from cases import loss

def rank(number):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=number, world_size=2)
    (model, x), mesh = loss(), init_device_mesh("cpu", (2,))
    parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel(use_local_output=False)})
    value = model(x)
    value.backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    gm.lookup("loss").assert_close(value, gradients=gradients)
    with pytest.raises(gm.Mismatch, match="grad.up.weight"):
        gm.lookup("loss").assert_close(value, gradients=gradients | {"up.weight": 3 * gradients["up.weight"]})

torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


@pytest.fixture
def with_loss(project):
    project.cases(CASE)
    project.record()
    return project


def test_gradients_are_given_and_checked(with_loss):
    names = {}
    exec((with_loss.root / "goldens/cases.py").read_text(), names)
    model, x = names["loss"]()
    value = model(x)
    value.backward()
    gradients = {f"module.{name}": each.grad for name, each in model.named_parameters()}
    with with_loss.entered():
        found = gm.lookup("loss", precision="fp32")
    assert list(found.gradients) == ["up.weight", "up.bias", "down.weight", "down.bias", "input.0"]
    found.assert_close(value, gradients=gradients)
    with pytest.raises(gm.Mismatch, match="grad.up.bias"):
        found.assert_close(value, gradients=gradients | {"module.up.bias": 3 * model.up.bias.grad})
    with pytest.raises(gm.Mismatch, match="grad.up.bias is gone"):
        found.assert_close(value, gradients=gradients | {"module.up.bias": None})
    with pytest.raises(gm.GmError, match="by parameter name"):
        found.assert_close(value, gradients=list(gradients.values()))


def test_a_case_without_gradients_takes_none(recorded):
    with recorded.entered():
        found = gm.lookup("net")
    assert found.gradients == {}
    with pytest.raises(gm.GmError, match="backward=True"):
        found.assert_close(found.expected, gradients={})


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.skipif(sys.platform != "linux", reason="forks, and names Linux's loopback interface")
def test_dtensors_are_gathered(with_loss):
    with_loss.run(sys.executable, with_loss.write("ranks.py", RANKS), GLOO_SOCKET_IFNAME="lo").expect(0)
