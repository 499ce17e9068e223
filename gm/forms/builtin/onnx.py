"""The form `onnx`: `torch.onnx.export`, run by ONNX Runtime."""

from __future__ import annotations

import importlib.util
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gm.cases.forms import Form
from gm.environment.detect import CPU, TORCH_RELEASE
from gm.forms.builtin.flat import Flat
from gm.forms.engine import Caveat, Engine
from gm.forms.source import Model
from gm.run.model_parts import ModelParts
from gm.run.settings import without_fused_transformer

_BY_EXPORT = TORCH_RELEASE >= (2, 6)  # earlier releases export by way of TorchScript
_TOOLS = ("onnx", "onnxruntime", *(["onnxscript"] if _BY_EXPORT else []))
_ERRORS_ONLY = 3  # ONNX Runtime's log level


def convert(model: Model, inputs: object) -> Model:
    flat = Flat(model, inputs)
    names = [f"gm_input_{index}" for index in range(len(flat.example))]
    tensors = (*ModelParts.of(model).state().values(), *flat.example)
    device = next((tensor.device for tensor in tensors if tensor.device != CPU), CPU)
    options: dict[str, Any] = {"dynamo": True} if _BY_EXPORT else {}
    with tempfile.TemporaryDirectory(prefix="gm-onnx-") as folder, without_fused_transformer():
        file = str(Path(folder, "model.onnx"))
        torch.onnx.export(flat, flat.example, file, input_names=names, verbose=False, **options)
        session = _session(file, device)
    used = {each.name for each in session.get_inputs()}

    def graph(*tensors: Tensor) -> list[Tensor]:
        feed = {name: t.detach().cpu().numpy() for name, t in zip(names, tensors, strict=True) if name in used}
        return [torch.from_numpy(np.asarray(array)).to(device) for array in session.run(None, feed)]

    return flat.nested(graph)


def _session(file: str, device: torch.device) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _ERRORS_ONLY, torch.get_num_threads()
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0, "use_tf32": 0}))
    session = onnxruntime.InferenceSession(file, options, providers=providers)
    session.disable_fallback()  # or `run` would go on with the CPU if the GPU's provider raises
    if device != CPU and session.get_providers() == ["CPUExecutionProvider"]:
        warnings.warn(f"ONNX Runtime ran on the CPU, as it has no provider for {device.type}.", Caveat, stacklevel=1)
    return session


_MISSING = [name for name in _TOOLS if importlib.util.find_spec(name) is None]
ENGINE = Engine(
    Form("onnx", convert, libraries=(*_TOOLS, "onnxruntime-gpu")),
    absent=f"it needs {', '.join(_MISSING)}: pip install 'gm-goldens[onnx]'" if _MISSING else None,
    tappings=("returned",),
    has_gradients=False,
    has_steps=False,
    has_draws=False,
    is_float32_only=True,
)
