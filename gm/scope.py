"""Where a case is checked. Its baseline's pointer keeps this, so that narrowing a case cannot drop a check unseen."""

from __future__ import annotations

import msgspec

from gm.key import BACKENDS, PRECISIONS, Precision


class Scope(msgspec.Struct, frozen=True, omit_defaults=True):
    precisions: tuple[Precision, ...]
    devices: tuple[str, ...] = ()  # backends; empty for any

    @property
    def backends(self) -> tuple[str, ...]:
        """A ROCm build of torch calls its GPUs `cuda`, and so do its users."""
        named = {*self.devices, *["rocm"] * ("cuda" in self.devices)}
        return tuple(backend for backend in BACKENDS if not named or backend in named)

    def has(self, backend: str, precision: Precision) -> bool:
        return backend in self.backends and precision in self.precisions

    def joined(self, other: Scope) -> Scope:
        devices = {*self.devices, *other.devices} if self.devices and other.devices else set()
        return Scope(
            tuple(precision for precision in PRECISIONS if precision in (*self.precisions, *other.precisions)),
            tuple(backend for backend in BACKENDS if backend in devices),
        )

    def beyond(self, other: Scope) -> list[str]:
        """The precisions and the backends that the other lacks."""
        held = (*other.precisions, *other.backends)
        return [word for word in (*self.precisions, *self.backends) if word not in held]
