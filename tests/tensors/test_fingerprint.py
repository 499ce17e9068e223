import pytest
import torch

import gm
from gm.tensors.fingerprint import fingerprint


@pytest.mark.parametrize("count", [1, 1_021, 5_000, 32 * 1_021])
@pytest.mark.parametrize("salt", [0, 3])
def test_a_small_tensor_has_the_same_fingerprint_by_the_short_way(count, salt):
    values = gm.randn(count)
    assert torch.allclose(fingerprint(values, salt), fingerprint(torch.nn.Parameter(values), salt), rtol=1e-11, atol=0)
    values[0] = torch.nan
    assert torch.allclose(fingerprint(values, salt), fingerprint(torch.nn.Parameter(values), salt), rtol=1e-11, atol=0)
