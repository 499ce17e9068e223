"""TorchScript, which torch 2.16 no longer has."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
