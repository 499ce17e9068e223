"""Calls that exchange tensors between ranks. What gm keeps beside a tensor is exchanged in the same way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gm.run.blame import theirs
from gm.run.operators import Call
from gm.tensors.kinds import has_memory, is_narrow
from gm.tensors.tree import mapped, tensors_in


def can_mirror(call: Call) -> bool:
    given = list(tensors_in(call.args)) if call.operator.kind == "collective" else []
    return bool(given) and all(is_narrow(each) and has_memory(each) for each in given)


def mirrored(call: Call, mirror_of: Callable[[Tensor], Tensor]) -> Any:
    """The same call on other tensors. Every rank has to make it."""
    args, kwargs = mapped(lambda x: mirror_of(x) if isinstance(x, Tensor) else x, (call.args, call.kwargs))
    return finished(call, call.with_arguments(args, kwargs).run())


def finished(call: Call, result: Any) -> Any:
    """A collective returns before it has written, and gm reads its result at once."""
    if not call.operator.label.startswith("c10d."):
        return mapped(
            lambda x: theirs(torch.ops._c10d_functional.wait_tensor, x) if isinstance(x, Tensor) else x, result
        )
    handle = result[-1] if isinstance(result, tuple) else result
    if (work := torch.distributed.Work.unbox(handle)) is not None:
        theirs(work.wait)
    return result
