"""Telling from its goldens that a check waits for other hardware."""

from __future__ import annotations

from collections.abc import Sequence

from gm.key import BACKENDS, Key
from gm.schema import Entry


def gpus_of(entries: Sequence[Entry]) -> set[tuple[str, str]]:
    return {entry.key.platform for entry in entries if _is_of_a_gpu(entry)}


def has_run_only_on_other_gpus(entries: Sequence[Entry], here: Key) -> bool:
    """Whether every golden was recorded on a machine with a kind of GPU that is not here.

    Such a machine also records the baseline, on its CPU. So a CPU's golden shows that the check runs without a GPU
    only if it comes from another processor or another torch.
    """
    hosts = {_host(entry) for entry in entries if _is_of_a_gpu(entry)}
    recorded = (entry for entry in entries if entry.meta.origin != "imported")
    return bool(hosts) and here.platform not in gpus_of(entries) and hosts.issuperset(map(_host, recorded))


def _is_of_a_gpu(entry: Entry) -> bool:
    return entry.key.backend in BACKENDS and entry.key.backend != "cpu"


def _host(entry: Entry) -> tuple[str | None, str]:
    return entry.meta.context.get("cpu"), entry.key.torch
