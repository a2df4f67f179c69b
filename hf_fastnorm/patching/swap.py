"""Puts a patch on one module and takes it off again, by swapping `__class__`.

A new module would lose hooks and offload state; an instance `forward` would stay bound to the original in
DataParallel's replicas.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn

from .classes import STATE, block_class, norm_class, original_class
from .norm import NormPatch

SKIPPED = "_fastnorm_skipped"  # a norm that was left alone holds the reason under this name


class BlockPatch(NamedTuple):
    original: type[nn.Module]
    norms: frozenset[str]


Patch = NormPatch | BlockPatch | str  # a string is the reason for leaving a norm alone


def patch_of(module: nn.Module) -> Patch | None:
    return vars(module).get(STATE) or vars(module).get(SKIPPED)


def stock_class(module: nn.Module) -> type[nn.Module]:
    """The module's class without our patch, even if another library has since derived its own from ours."""
    ours = (cls for cls in type(module).__mro__ if original_class(cls) is not cls)
    return original_class(next(ours, type(module)))


def has_foreign_forward(module: nn.Module) -> bool:
    """Whether someone other than accelerate has put a `forward` on the instance."""
    state = vars(module)
    innermost = state.get("_old_forward" if "_hf_hook" in state else "forward")
    return innermost is not None and not _is_own_forward(module, innermost)


def _is_own_forward(module: nn.Module, method: Any) -> bool:
    own = (type(module).forward, stock_class(module).forward)
    return getattr(method, "__self__", None) is module and getattr(method, "__func__", None) in own


def put_on(module: nn.Module, patch: Patch) -> None:
    if isinstance(patch, str):
        vars(module)[SKIPPED] = patch
        return
    if type(module) is patch.original:
        patched = norm_class(patch.original) if isinstance(patch, NormPatch) else block_class(*patch)  # type: ignore[arg-type]
        if patched is None:
            return
        _set_class(module, patched)
    vars(module)[STATE] = patch


def take_off(module: nn.Module) -> Patch | None:
    """Under a class that another library derived from ours, such as FSDP2's, ours stays, and does nothing."""
    patch = patch_of(module)
    vars(module).pop(STATE, None)
    vars(module).pop(SKIPPED, None)
    if original_class(type(module)) is not type(module):
        _set_class(module, original_class(type(module)))
    return patch


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    state = vars(module)
    # Accelerate holds on to the bound method: while its hook is on, and as an instance attribute afterwards.
    stale = [name for name in ("_old_forward", "forward") if _is_own_forward(module, state.get(name))]
    module.__class__ = cls
    if "forward" in stale:
        del state["forward"]
    if "_old_forward" in stale:
        state["_old_forward"] = cls.forward.__get__(module)
