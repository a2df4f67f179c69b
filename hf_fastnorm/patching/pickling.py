"""Pickles and copies of patched modules (docs/architecture.md, Formats).

Stored pickles call `rebuild` by this module's name and its own: neither may move.
"""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from .attach import put_on, stock_twin
from .forwards import block_patch, norm_patch
from .norm import Options
from .patch import STATE, Patch

FORMAT = 1


def reduce_patched(patch: Patch, protocol: int) -> Any:
    """The unpatched module's state, and what it takes to patch it again."""
    twin = stock_twin(patch.module())
    cls = type(twin)
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return twin.__reduce_ex__(protocol)  # the class has a way of its own, which gives an unpatched module
    return rebuild, (FORMAT, cls, patch.described), twin.__getstate__()


def rebuild(format: int, cls: type[nn.Module], described: dict[str, Any]) -> nn.Module:
    """An empty module, which is patched once pickle has filled it in. Its first call recognises it afresh."""
    if format > FORMAT:
        raise ValueError(f"this model was pickled by a newer hf_fastnorm (format {format}, not {FORMAT}): upgrade it")
    module = object.__new__(cls)
    if described:
        fused_norms = described.get("fused_norms")
        patch = block_patch(cls, frozenset(fused_norms)) if fused_norms else norm_patch(cls, Options(**described))
        patch.bind(module)
        vars(module).update({STATE: patch, "__setstate__": partial(_fill_in, module, patch)})
    return module


def _fill_in(module: nn.Module, patch: Patch, state: Any) -> None:
    del vars(module)["__setstate__"]
    module.__setstate__(state)
    put_on(module, patch)
