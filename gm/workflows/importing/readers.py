"""Reading files of expected outputs that other tools wrote. No code in them is run."""

from __future__ import annotations

import io
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from gm.errors import GmError, StoreError
from gm.key import version_order
from gm.store.format import decode_record
from gm.workflows.importing.unzipped import load_unzipped

_SAFE_TORCH = "2.6"  # before it, a file can run code in spite of `weights_only` (CVE-2025-32434)


def read_foreign(path: Path) -> object:
    """The format is told from the contents: torchvision calls its files .pkl, and others .pt, .pth or .bin."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StoreError(f"{path} cannot be read: {error.strerror}.") from error
    try:
        return _reader(data, path)(data, path)
    except GmError:
        raise
    except Exception as error:  # each library has errors of its own for a damaged file
        problem = f"{type(error).__name__}: {str(error).partition('. ')[0]}"
        raise StoreError(f"{path} cannot be loaded ({problem}). Restore it, or save its tensors again.") from error


def _reader(data: bytes, path: Path) -> Callable[[bytes, Path], object]:
    if data.startswith(b"\x93NUMPY"):
        return _numpy
    if data[8:10] in (b'{"', b"{}"):  # before the others, since its first bytes are a length and can be anything
        return _safetensors
    if data.startswith(b"PK"):
        names = zipfile.ZipFile(io.BytesIO(data)).namelist()
        return _numpy if all(name.endswith(".npy") for name in names) else _torch
    if data.startswith(pickle.PROTO):
        return _torch
    if data.startswith(b"version https://git-lfs"):
        raise StoreError(f"{path} is a Git LFS pointer. Fetch its data with `git lfs pull`.")
    raise StoreError(f"{path} is not a torch.save, .npy, .npz or safetensors file. Save its values as one of these.")


def _torch(data: bytes, path: Path) -> object:
    if version_order(str(torch.__version__)) < version_order(_SAFE_TORCH):
        raise StoreError(
            f"{path} is a pickle, which torch {torch.__version__} cannot load safely. Import it under torch "
            f"{_SAFE_TORCH} or later: the baseline then serves this torch too."
        )
    try:
        return _weights(data)
    except pickle.UnpicklingError as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"holds a {needed[1]}" if needed else "is a pickle of more than tensors, or is damaged"
        raise StoreError(
            f"{path} {problem}, and gm loads only tensors and plain containers. If you trust the file, load it "
            "yourself and save its tensors with torch.save."
        ) from error


def _weights(data: bytes) -> object:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's advice on old formats is for those who call it
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        if not data.startswith(pickle.PROTO):
            raise
    return load_unzipped(data)


def _numpy(data: bytes, path: Path) -> object:
    loaded = np.load(io.BytesIO(data), allow_pickle=False)
    if isinstance(loaded, np.ndarray):
        return loaded
    unnamed = [f"arr_{index}" for index in range(len(loaded))]  # as `np.savez(file, a, b)` calls them
    if unnamed and set(loaded) == set(unnamed):
        return tuple(loaded[name] for name in unnamed) if unnamed[1:] else loaded["arr_0"]
    return _nested(dict(loaded))


def _safetensors(data: bytes, path: Path) -> object:
    try:
        decode_record(data, str(path))
    except StoreError:
        return _nested(dict(sorted(safetensors.torch.load(data).items())))
    raise StoreError(f"{path} was written by gm. `gm accept --from` takes a candidate, and `gm restore` an old golden.")


def _nested(flat: dict[str, Any]) -> object:
    """Names such as `0.boxes` are paths. Comparators need the nesting that they stand for."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, dot, rest = name.partition(".")
        if dot and (not rest or head in flat):  # no nesting has these names
            return flat
        groups.setdefault(head, {})[rest] = value
    nested = {head: group[""] if "" in group else _nested(group) for head, group in groups.items()}
    indices = [str(index) for index in range(len(nested))]
    return [nested[index] for index in indices] if nested and set(nested) == set(indices) else nested
