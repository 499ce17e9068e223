"""gm's own tensors stay on the CPU, whatever device a suite has made torch's default."""

import ast
from pathlib import Path

import pytest

import gm

FACTORIES = {"zeros", "ones", "full", "empty", "eye", "tensor", "as_tensor", "arange", "linspace", "rand", "randn"}
TESTS = """
import pytest

@pytest.fixture
def model():
    made = gm.seeded(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8, eps=EPS)))
    with torch.device(ELSEWHERE):
        yield made

def test_pass(golden, model):
    golden.run(model, gm.randn(16, 8), backward=True)

def test_run(golden, model):
    def train(x):
        for _ in range(3):
            model.zero_grad()
            model(x).square().mul(x).mean().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= weight.grad
            yield model(x).mean()

    golden.run(train, gm.randn(16, 8))
"""


def test_every_tensor_that_gm_makes_names_its_device():
    calls = [
        f"{path.name}:{node.lineno}"
        for path in Path(gm.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in {f"torch.{name}" for name in FACTORIES}
        and not any(keyword.arg in ("device", None) for keyword in node.keywords)
    ]
    assert calls == []


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_recording_and_diagnosing_under_another_default(project, device):
    project.cases(f"EPS, ELSEWHERE = 1e-5, {device!r}\n{TESTS}", "test_it.py")
    project.pytest("--gm-regenerate").expect(0)
    if project.pending():
        project.gm("accept").expect(0)
    project.pytest("--gm-deep").expect(0)
    project.cases(f"EPS, ELSEWHERE = 1e-2, {device!r}\n{TESTS}", "test_it.py")
    results = project.gm("verify", "--json").expect(1).results
    assert [(result["cause"], result["where"].rpartition(".")[2]) for result in results] == [("model", "1")] * 2
