"""Pickles and copies of patched modules (docs/architecture.md, Formats).

Stored pickles call `rebuild` by this module's name and its own: neither may move.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from .classes import STATE, original_class
from .norm import NormPatch, Options
from .swap import BlockPatch, patch_of, put_on

FORMAT = 1


def reduce_patched(module: nn.Module) -> tuple[Any, ...]:
    patch = patch_of(module)
    described: dict[str, Any] = {}
    if isinstance(patch, NormPatch):
        described = patch.options._asdict()
    elif isinstance(patch, BlockPatch):
        described = {"fused_norms": sorted(patch.norms)}
    state: Any = module.__getstate__()
    return (
        rebuild,
        (FORMAT, original_class(type(module)), described),
        {name: state[name] for name in state if name != STATE},
    )


def rebuild(format: int, cls: type[nn.Module], described: dict[str, Any]) -> nn.Module:
    """An empty patched module. Pickle fills it in afterwards, and its first call recognises it afresh."""
    if format > FORMAT:
        raise ValueError(f"this model was pickled by a newer hf_fastnorm (format {format}, not {FORMAT}): upgrade it")
    module = object.__new__(cls)
    if "fused_norms" in described:
        put_on(module, BlockPatch(cls, frozenset(described["fused_norms"])))
    elif described:
        put_on(module, NormPatch(cls, Options(**described)))
    return module
