"""Each region that torch.compile makes is a kernel, and the graph that it was made from is its formula."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from gm.run.blame import theirs
from gm.run.compiler import fresh_compiler
from gm.run.kernels.declared import Function, Kernel
from gm.run.kernels.routing import KernelCall
from gm.run.settings import setting


@contextlib.contextmanager
def regions_to(take: Callable[[KernelCall], Any]) -> Iterator[None]:
    """All is compiled anew, and each call of a region goes to `take`."""
    kind = sys.modules["torch._dynamo.output_graph"].OutputGraph
    compile_graph = kind.call_user_compiler

    def compile_and_divert(output: Any, graph: Any, *args: Any, **kwargs: Any) -> Function:
        formula = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))  # a backend rewrites the one that it gets
        compiled = theirs(compile_graph, output, graph, *args, **kwargs)
        if graph in (compiled, getattr(compiled, "__self__", None)) and graph.code == formula.code:
            return compiled  # the eager backend, as inside `flex_attention`
        code = output.root_tx.f_code
        name = f"the region of {code.co_name} in {Path(code.co_filename).name} with {len(formula.graph.nodes)} nodes"
        kernel = Kernel(name, formula.forward)
        return lambda *given: take(KernelCall(kernel, compiled, given, {}))

    with fresh_compiler(), setting(kind, "call_user_compiler", compile_and_divert):
        yield
