"""What the benchmark tries: a case, the faults to plant in it, and the test that its kernel's own project has."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
PHASES = ("forward", "backward")
Planted = Callable[[], contextlib.AbstractContextManager]
_STEPS = 3  # those whose operators gm checks
_GOLDEN_RATIO = 0.6180339887498949  # its multiples fill the unit interval evenly


@dataclass
class Fault:
    """A gain in one direction of a kernel. `plant(enlarge)` is a context in which results go through `enlarge`."""

    kernel: str
    phase: str
    plant: Callable[[Callable[[Tensor], Tensor]], contextlib.AbstractContextManager]
    # A kernel that never ran would look like a miss. This is no bool, which gm would restore with the model's state.
    reached: threading.Event = field(default_factory=threading.Event)

    def of(self, gain: float) -> contextlib.AbstractContextManager:
        def enlarge(result):
            self.reached.set()
            return enlarged(result, gain)

        self.reached.clear()
        return self.plant(enlarge)


@dataclass(frozen=True)
class Trial:
    build: Callable[[str], tuple]  # gives the model and its inputs; only a quantiser needs the device that it is told
    options: dict  # of `gm.case`
    faults: Sequence[Fault] = ()
    gain: float = 0.01
    own_test: Callable[[str, Planted], bool] | None = None  # whether it passes on a device; with it, the ladder runs
    portable: bool = True  # whether to check it against a CPU's baseline too


def enlarged(result: Tensor, gain: float) -> Tensor:
    """The result as if the gain had come before its rounding.

    A bf16 value that is multiplied by 1.001 rounds back to itself. So each element first gets a stand-in for the part
    that rounding took from it. Those are not drawn at random, since gm refuses a model that draws.
    """
    wide = result.double()
    if result.element_size() == 2:
        places = torch.arange(result.numel(), dtype=wide.dtype, device=wide.device).view(wide.shape)
        spacing = wide.abs().log2().floor().exp2() * torch.finfo(result.dtype).eps
        wide = wide + spacing * ((places * _GOLDEN_RATIO).frac() - 0.5)
    return torch.empty_like(result).copy_(wide * (1 + gain))


class Trainer:
    """Its method `run` is a run of steps, whose model a form can reach."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Tensor], Tensor]):
        self.model, self.loss = model, loss

    def run(self, batches: Tensor) -> Iterator[dict]:
        optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        for batch in batches.chunk(_STEPS):
            loss = self.loss(self.model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield {"loss": loss}
