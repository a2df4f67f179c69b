"""Patches and unpatches whole models."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TypeVar

from torch import nn

from ..backends import selection
from ..runtime.planner import Options
from . import hub
from .attach import KEEPS_HUB_KERNEL, LEFT_OUT_OF_REPLAY, SKIPPED, put_on, take_off
from .choose import KINDS, Wishes, choose
from .exclusion import excluded_modules
from .forwards import new_patch
from .mistakes import require_module
from .patch import Role
from .pickling import COPYING

Model = TypeVar("Model", bound=nn.Module)

HUB_KERNELS = ("replace", "keep")


def patch_model(
    model: Model,
    *,
    numerics: str = "exact",
    fuse_residual: bool = True,
    backend: str = "auto",
    exclude: Iterable[str] = (),
    hub_kernels: str = "replace",
    fuse: Iterable[str] = KINDS,
    replay: bool | str = "auto",
    strict: bool = False,
) -> Model:
    """Moves the model's norms, their neighbours and its loss onto fused kernels, and replays small calls. Returns it.

    numerics: "exact" gives the bits of the unpatched model. With "batch_invariant" the norms sum in one fixed order.
    fuse_residual: whether the adds before and after norms run in the norms' kernels.
    backend: "auto", "cuda", "triton" or "cpu". A named back end that cannot run raises.
    exclude: glob patterns of module names to leave alone, with all that is inside them. Their layers are not replayed.
    hub_kernels: "replace" takes over what we serve from any Hub kernel, now or later. "keep" leaves it to that.
    fuse: which of "norm", "rotary", "activation", "loss" and "linear" to patch. The last is for replay on a CPU.
    replay: "auto" plays calls without gradients from a trace, without their Python, unless they are large.
        True does so at any size. False never does.
    strict: whether a call that would fall back to a region's original code raises RuntimeError.
    """
    require_module(model)
    for name, switch in (("fuse_residual", fuse_residual), ("strict", strict)):
        if not isinstance(switch, bool):
            raise TypeError(f"{name} must be True or False, not {switch!r}")
    if hub_kernels not in HUB_KERNELS:
        raise ValueError(f"hub_kernels must be one of {HUB_KERNELS}, not {hub_kernels!r}")
    if not isinstance(replay, bool) and not (isinstance(replay, str) and replay == "auto"):
        raise ValueError(f'replay must be "auto", True or False, not {replay!r}')
    patterns, kinds = _patterns(exclude), _kinds(fuse)
    if is_disabled():
        return model
    selection.check_options(numerics, backend)

    # Decided in full before anything changes, so that an error leaves the model as it was.
    wishes = Wishes(Options(numerics, backend, strict=strict), kinds, fuse_residual, hub_kernels == "replace", replay)
    choices = choose(model, wishes, excluded_modules(model, patterns))
    patches = {
        module: each if isinstance(each, str) else new_patch(type(module), each)
        for module, each in choices.modules.items()
    }
    unpatch_model(model)
    for layer, reason in choices.left_out_of_replay.items():
        vars(layer)[LEFT_OUT_OF_REPLAY] = reason
    for module, patch in patches.items():
        if isinstance(patch, str):
            vars(module)[SKIPPED] = patch
            continue
        # A Hub kernel for a whole block does more than we would.
        if hub.can_get_hub_kernel(module) and (hub_kernels == "keep" or patch.role is Role.BLOCK):
            vars(module)[KEEPS_HUB_KERNEL] = True
        put_on(module, patch, COPYING)
    return model


def unpatch_model(model: Model) -> Model:
    """Restores the model to what it was before `patch_model`. In place; returns it."""
    require_module(model)
    for module in model.modules():
        take_off(module)
    return model


def is_disabled() -> bool:
    return os.environ.get("HF_FASTNORM_DISABLE", "0") not in ("", "0")


def _patterns(exclude: Iterable[str]) -> tuple[str, ...]:
    patterns = (exclude,) if isinstance(exclude, str) or not isinstance(exclude, Iterable) else tuple(exclude)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must hold glob patterns of module names, not {exclude!r}")
    return patterns


def _kinds(fuse: Iterable[str]) -> frozenset[str]:
    kinds = (fuse,) if isinstance(fuse, str) or not isinstance(fuse, Iterable) else tuple(fuse)
    if not all(isinstance(kind, str) for kind in kinds):
        raise TypeError(f"fuse must hold some of {KINDS}, not {fuse!r}")
    if unknown := [kind for kind in kinds if kind not in KINDS]:
        raise ValueError(f"fuse must hold some of {KINDS}, not {unknown[0]!r}")
    return frozenset(kinds)
