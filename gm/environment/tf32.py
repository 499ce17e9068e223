"""torch's switches for float32 products in fewer bits: setting them for a while, and leaving no trace.

From torch 2.9 on they form a tree, in which `none` inherits and a read gives the inherited value. The older switches
write into that tree, keep a value of their own too, and raise when they are read while the two disagree.

Later releases start cuDNN in a state that means TF32 unless a wider switch is set. Nothing can set that state again, so
while it lasts gm steers cuDNN from the root of the tree.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch

_Node = tuple[str, str]  # a backend and an operator
_HAS_TREE = hasattr(torch._C, "_get_fp32_precision_getter")
_ROOT, _CUDA = ("generic", "all"), ("cuda", "all")
_WIDE = (_ROOT, _CUDA, ("mkldnn", "all"))
_CUDNN = (("cuda", "conv"), ("cuda", "rnn"))
_MATMUL = (("cuda", "matmul"), ("mkldnn", "matmul"))
_NODES = (*_WIDE, *_CUDNN, *_MATMUL, ("mkldnn", "conv"), ("mkldnn", "rnn"))  # each after those that it inherits from


@dataclass(frozen=True)
class _Saved:
    cudnn: bool
    matmul: str
    tree: dict[_Node, str]  # as set, not as inherited; without the nodes that are in cuDNN's first state

    @property
    def untouched(self) -> list[_Node]:
        return [node for node in _CUDNN if _HAS_TREE and node not in self.tree]


@contextlib.contextmanager
def switched(cudnn: bool, matmul: str) -> Iterator[None]:
    """Allow TF32 in cuDNN or not, and set the matmul precision. The way out also undoes what the code inside set."""
    with _quietly():
        saved = _take()
    with _cudnn_from_the_root() if saved.untouched else contextlib.nullcontext():
        try:
            _set_older(cudnn, matmul)
            for node in _MATMUL if _HAS_TREE and matmul == "highest" else ():
                _write(node, "none")  # as in a new process, where a model's own wider switch reaches them
            yield
        finally:
            _put_back(saved)


def cudnn_allows_tf32() -> bool:
    return "tf32" in map(_read, _CUDNN) if _HAS_TREE else torch.backends.cudnn.allow_tf32


def matmul_precision(device: torch.device) -> str:
    """What is asked of this device, in the words of `torch.set_float32_matmul_precision`."""
    if _HAS_TREE:
        asked = _read(("cuda" if device.type == "cuda" else "mkldnn", "matmul"))
        return {"tf32": "high", "bf16": "medium"}.get(asked, "highest")
    asked = torch.get_float32_matmul_precision()
    return "high" if asked == "highest" and torch.backends.cuda.matmul.allow_tf32 else asked


def _take() -> _Saved:
    """Read every switch. That takes clearing the tree, since a node shows its own value only under empty ones."""
    tree: dict[_Node, str] = {}
    if not _HAS_TREE:
        return _Saved(torch._C._get_cudnn_allow_tf32(), torch.get_float32_matmul_precision(), tree)
    for node in _NODES:
        value = _read(node)
        if not (node in _CUDNN and value == "tf32" and _inherits(node)):
            tree[node] = value
            _write(node, "none")
    try:
        cudnn = torch._C._get_cudnn_allow_tf32()
    except RuntimeError:  # it disagrees with the cleared tree
        cudnn = True
    return _Saved(cudnn, torch.get_float32_matmul_precision(), tree)


def _put_back(saved: _Saved) -> None:
    _set_older(saved.cudnn, saved.matmul)
    for node in _WIDE if _HAS_TREE else ():
        _write(node, "none")
    lost = [node for node in saved.untouched if _read(node) != "tf32" or not _inherits(node)]
    for node, value in saved.tree.items():
        _write(node, value)
    for node in lost:  # the model has set it by name, and the nearest state has the same effect for now
        _write(node, "tf32" if saved.tree[_ROOT] == saved.tree[_CUDA] == "none" else "none")


def _inherits(node: _Node) -> bool:
    """For a node under empty ones."""
    _write(_ROOT, "ieee")
    follows = _read(node) == "ieee"
    _write(_ROOT, "none")
    return follows


def _set_older(cudnn: bool, matmul: str) -> None:
    """By torch's own setter, which works also where `torch.backends` has frozen its flags."""
    with _quietly():
        torch._C._set_cudnn_allow_tf32(cudnn)
        torch.set_float32_matmul_precision(matmul)


@contextlib.contextmanager
def _cudnn_from_the_root() -> Iterator[None]:
    """Stand in for `cudnn.allow_tf32`, which models, `torch.export` and `cudnn.flags` read and write back.

    The real one would raise when it is read, and end cuDNN's first state when it is written.
    """
    flag = vars(type(torch.backends.cudnn))["allow_tf32"]
    places = [(flag, "getter"), (flag, "setter"), *((torch._C, f"_{verb}_cudnn_allow_tf32") for verb in ("get", "set"))]
    originals = [getattr(*place) for place in places]
    for (owner, name), function in zip(places, 2 * [cudnn_allows_tf32, _steer_cudnn], strict=True):
        setattr(owner, name, function)
    try:
        yield
    finally:
        for (owner, name), function in zip(places, originals, strict=True):
            setattr(owner, name, function)


def _steer_cudnn(allow_tf32: bool) -> None:
    """Write as near to the root as will do."""
    wide, own = ("none", "tf32") if allow_tf32 else ("ieee", "ieee")
    if any((_read(node) == "tf32") != allow_tf32 for node in _CUDNN):
        _write(_ROOT, wide)
        _write(_CUDA, "none")
    for node in _CUDNN:
        if (_read(node) == "tf32") != allow_tf32:
            _write(node, own)


def _read(node: _Node) -> str:
    return torch._C._get_fp32_precision_getter(*node)


def _write(node: _Node, value: str) -> None:
    torch._C._set_fp32_precision_setter(*node, value)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """torch 2.9 deprecates the older switches, which its own code still reads."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
