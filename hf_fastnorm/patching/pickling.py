"""Pickles and copies of patched modules, each of which gets a patch of its own (docs/architecture.md, Formats).

Stored pickles call `rebuild` by this module's name and its own: neither may move.
"""

from __future__ import annotations

import copy
import copyreg
import weakref
from functools import partial
from typing import Any

from torch import nn

from .. import _compat
from .attach import put_on, stock_twin
from .forwards import new_patch
from .namespace import STATE
from .patch import Patch, patch_of
from .schema import FORMAT, read_settings, written_settings


def rebuild(format: int, cls: type[nn.Module], stored: dict[str, Any]) -> nn.Module:
    """An empty module, which is patched once pickle has filled it in. Its first call recognises it afresh."""
    settings = read_settings(format, stored)
    module = object.__new__(cls)
    if settings is not None:
        patch = new_patch(cls, settings)
        patch.module = weakref.ref(module)
        vars(module).update({STATE: patch, "__setstate__": partial(_fill_in, module, patch)})
    return module


def _fill_in(module: nn.Module, patch: Patch, state: Any) -> None:
    del vars(module)["__setstate__"], vars(module)[STATE]
    module.__setstate__(state)
    put_on(module, patch, COPYING)


def _reduce(patch: Patch, protocol: int) -> Any:
    """The unpatched module's state, and what it takes to patch it again."""
    twin = stock_twin(patch.owner(), patch)
    cls = type(twin)
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return twin.__reduce_ex__(protocol)  # the class has a way of its own, which gives an unpatched module
    return rebuild, (FORMAT, cls, written_settings(patch.settings)), twin.__getstate__()


def _deepcopy(patch: Patch, memo: dict[int, Any]) -> Any:
    """A class that copies its `__dict__` itself, as a parametrised module's does, would give an unpatched copy."""
    module = patch.owner()
    cls = type(module)
    if not hasattr(cls, "__deepcopy__"):
        reduce = copyreg.dispatch_table.get(cls)
        return _compat.reconstruct(module, memo, *(reduce(module) if reduce else module.__reduce_ex__(4)))
    twin = cls.__deepcopy__(module, memo)
    if type(twin) is cls and patch_of(twin) is None:
        made = new_patch(cls, patch.settings)
        made.displaced = copy.deepcopy(patch.displaced, memo)
        made.displaced_functions = patch.displaced_functions.copy()
        put_on(twin, made, COPYING)
    return twin


def _replicate_for_data_parallel(patch: Patch) -> nn.Module:
    replica: nn.Module = stock_twin(patch.module(), patch)._replicate_for_data_parallel()
    if patch.displaced and "forward" not in vars(patch.module()):
        vars(replica).pop("forward", None)  # the Hub kernel is bound to the original
    put_on(replica, copy.copy(patch), COPYING)
    return replica


COPYING: dict[str, Any] = {
    "__reduce_ex__": _reduce,
    "__deepcopy__": _deepcopy,
    "_replicate_for_data_parallel": _replicate_for_data_parallel,
}
