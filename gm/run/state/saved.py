"""What every kind of state can do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class Impurity:
    """A change that a pass made, and that a case has to allow."""

    word: Literal["stateful", "random"]
    names: list[str]  # of parameters and buffers, or of random generators


class Saved(Protocol):
    """One kind of state at one moment."""

    def impurity(self) -> Impurity | None:
        """What has changed since, if a change of this kind needs a waiver."""

    def restore(self) -> None: ...
