"""PIL images, known by their pixels. gm never imports PIL: whoever has an image has done so."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor


def may_give_images() -> bool:
    return "PIL.Image" in sys.modules


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def pixels_of(image: Any) -> Tensor:
    """By row, column and, if there are several, band. A palette's indices become its colours."""
    array = np.array(image.convert("RGBA") if image.mode in ("P", "PA") else image)
    if array.dtype.kind == "b":  # PIL's true is the byte 255, and torch's has to be 1
        return torch.from_numpy(array.view(np.uint8) != 0)
    return torch.from_numpy(array.astype(np.int32) if array.dtype.kind == "u" and array.itemsize > 1 else array)
