"""Every dtype that this torch has, as an output, a weight and an input."""

import pytest
import torch

from gm.tensors.kinds import is_opaque

NAMES = sorted({str(value).removeprefix("torch.") for value in vars(torch).values() if isinstance(value, torch.dtype)})
OPAQUE = [name for name in NAMES if is_opaque(getattr(torch, name))]
CASES = """
from gm.tensors.kinds import is_opaque, size_of

def values(name):
    dtype, numbers = getattr(torch, name), (torch.arange(256) % 7 + 1.0) * {factor}
    if name.startswith("q"):
        return torch.quantize_per_tensor(numbers, 7.0 if "2x4" in name else 1.0, 0, dtype)
    if is_opaque(dtype):
        return numbers.to(torch.uint8).repeat(size_of(dtype)).view(dtype)
    return numbers > 3 if dtype == torch.bool else numbers.to(dtype)

def numbers_in(tensor):
    if tensor.is_quantized:
        return tensor.dequantize()[:4]
    tensor = torch.view_as_real(tensor)[:, 0] if tensor.is_complex() else tensor
    return (tensor.view(torch.uint8) if is_opaque(tensor.dtype) else tensor)[:4].float()

class Holder(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter(values(dtype), requires_grad=False)
        self.register_buffer("buffer", values(dtype))

    def forward(self, x):
        return numbers_in(x) + numbers_in(self.weight) + numbers_in(self.buffer)

@gm.case(name="{{dtype}}", params={{"dtype": {names}}})
def case(dtype):
    return {returned}
"""
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def recorded_and_checked(project, returned):
    """By dtype: the results of a recording, of a check, and of a check after a change."""
    found = []
    for command, factor in (("regenerate", 1), ("verify", 1), ("verify", 4)):
        project.cases(CASES.format(names=NAMES, returned=returned, factor=factor))
        found.append({each["case"]: each for each in project.gm(command, "--json").results})
        if command == "regenerate" and project.pending():
            project.gm("accept").expect(0)
    return {name: [results[name] for results in found] for name in NAMES}


def test_an_output_of_any_dtype_is_checked_or_gets_a_clear_error(project):
    for name, (recorded, same, changed) in recorded_and_checked(project, "lambda: values(dtype), ()").items():
        if name in OPAQUE:
            assert recorded["message"].startswith(f"output has the dtype {name}, ")
            assert ".view(torch.uint8)" in recorded["message"]
        else:
            assert (same["status"], changed["status"], changed["cause"]) == ("pass", "fail", "model"), name


def test_weights_and_inputs_of_any_dtype_are_checked(project):
    for name, (recorded, same, changed) in recorded_and_checked(project, "Holder(dtype), values(dtype)").items():
        assert "reference" in recorded["checks"], (name, recorded["message"], recorded["warnings"])
        assert (same["status"], changed["status"], changed["cause"]) == ("pass", "fail", "weights"), name


def test_only_dtypes_that_torch_cannot_convert_count_as_opaque():
    for name in OPAQUE:
        with pytest.raises(RuntimeError):
            torch.zeros(8, dtype=torch.uint8).view(getattr(torch, name)).float()
