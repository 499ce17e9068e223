"""Any nesting of values goes into a file and comes back whole."""

import collections
import dataclasses

import numpy as np
import pytest
import torch
from measured import Values

import gm
from gm.compare.outputs import stored_outputs


@dataclasses.dataclass
class Box:
    side: float
    name: str


def test_every_kind_of_value_comes_back():
    z = torch.tensor([1 + 2j, 3 - 4j], dtype=torch.complex128)
    shared = gm.rand(4, 4)
    value = {
        "tensors": [shared, shared.T, shared[:1].expand(3, 4), shared.to_sparse(), shared.bfloat16(), shared > 0.5],
        "views": (z.conj(), z.conj().imag),
        "numpy": [np.arange(1, 4, dtype=">f4")[::-1], np.float32(2), np.array(["a", "b"])],
        "plain": [1, 2.5, True, None, "text\n\ud800", 10**30, 1j, [], {}],
        "__metadata__": Box(1.5, "b"),
        "a.b": collections.namedtuple("Pair", "x y")(1, 2),
        "a": {"b": 3, 1: 4, "1": 5},
        "output": 6,
    }
    golden = Values(value)
    back = stored_outputs(golden.golden).value()
    assert golden.passes(value) and golden.passes(back)
    assert back["plain"] == value["plain"] and back["a"] == value["a"] and back["output"] == 6
    assert back["__metadata__"] == {"side": 1.5, "name": "b"} and back["a.b"] == {"x": 1, "y": 2}
    assert back["views"][0].tolist() == [1 - 2j, 3 + 4j] and back["views"][1].tolist() == [-2, 4]
    assert isinstance(back["numpy"][0], np.ndarray) and back["numpy"][0].tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    ("changed", "path", "detail"),
    [
        ({"a": torch.ones(2)}, "b", "is gone"),
        ({"a": torch.ones(2), "b": None, "c": 1}, "c", "is new"),
        ({"a": torch.ones(3), "b": None}, "a", "has shape [3], expected [2]"),
        ({"a": torch.ones(2).double(), "b": None}, "a", "is float64, expected float32"),
        ({"a": torch.ones(2), "b": torch.ones(1)}, "b", "is a tensor, expected null"),
    ],
)
def test_changes_of_structure(changed, path, detail):
    (found,) = Values({"a": torch.ones(2), "b": None}).failures(changed)
    assert (found.kind, found.path, found.detail) == ("structure", path, detail)


def test_what_cannot_be_stored_is_named():
    cyclic, deep = [torch.ones(1)], [1]
    cyclic.append(cyclic)
    for _ in range(100):
        deep = [deep]
    for value, text in [
        ({"a": [object()]}, "a.0 is a builtins.object"),
        (cyclic, "contains itself"),
        (deep, "64 deep"),
        ([1] * 100_002, "100,000"),
    ]:
        with pytest.raises(gm.GmError, match=text):
            Values(value)
