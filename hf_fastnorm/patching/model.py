"""Patches and unpatches whole models."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

from torch import nn

from ..backends import selection
from . import hub
from .attach import KEEPS_HUB_KERNEL, SKIPPED, has_foreign_forward, put_on, take_off
from .candidates import require_candidate
from .configurations import recognised
from .forwards import block_patch, has_add_to_fuse, norm_patch
from .norm import Options
from .patch import WHOLE_FORWARD, Patch
from .recognise import Unrecognised, own_tensors

Model = TypeVar("Model", bound=nn.Module)

HUB_KERNELS = ("replace", "keep")
NORM_NAME = re.compile(r"Norm(?![a-z])|[a-z]norm$")  # only decides what the report mentions


def patch_model(
    model: Model,
    *,
    numerics: str = "exact",
    fuse_residual: bool = True,
    backend: str = "auto",
    exclude: Iterable[str] = (),
    hub_kernels: str = "replace",
) -> Model:
    """Moves the model's norms, and the residual adds before them, onto fused kernels. In place; returns it.

    numerics: "exact" gives the bits of the unpatched model. "batch_invariant" sums in one fixed order instead.
    backend: "auto", "cuda", "triton" or "cpu". A named back end that cannot run raises.
    exclude: glob patterns of module names to leave alone, with all that is inside them.
    hub_kernels: "replace" takes over the norms that run a Hub kernel, now or later. "keep" leaves them to it.
    """
    require_module(model)
    if not isinstance(fuse_residual, bool):
        raise TypeError(f"fuse_residual must be True or False, not {fuse_residual!r}")
    if hub_kernels not in HUB_KERNELS:
        raise ValueError(f"hub_kernels must be one of {HUB_KERNELS}, not {hub_kernels!r}")
    patterns = _patterns(exclude)
    if os.environ.get("HF_FASTNORM_DISABLE", "0") not in ("", "0"):
        return model
    selection.check_options(numerics, backend)

    # Decided in full before anything changes, so that an error leaves the model as it was.
    excluded = _excluded(model, patterns)
    patches = dict(_norm_patches(model, Options(numerics, backend), excluded))
    if fuse_residual:
        patches.update(_block_patches(model, patches, excluded))
    unpatch_model(model)
    for module, patch in patches.items():
        if isinstance(patch, str):
            vars(module)[SKIPPED] = patch
            continue
        # A Hub kernel for a whole block does more than we would.
        if hub.can_get_hub_kernel(module) and (hub_kernels == "keep" or WHOLE_FORWARD not in patch.regions):
            vars(module)[KEEPS_HUB_KERNEL] = True
        put_on(module, patch)
    return model


def unpatch_model(model: Model) -> Model:
    """Restores the model to what it was before `patch_model`. In place; returns it."""
    require_module(model)
    for module in model.modules():
        take_off(module)
    return model


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        hint = ": pass its `.model`" if isinstance(getattr(model, "model", None), nn.Module) else ""
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}{hint}")


def _patterns(exclude: Iterable[str]) -> tuple[str, ...]:
    patterns = (exclude,) if isinstance(exclude, str) or not isinstance(exclude, Iterable) else tuple(exclude)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"exclude must hold glob patterns of module names, not {exclude!r}")
    return patterns


def _excluded(model: nn.Module, patterns: tuple[str, ...]) -> dict[nn.Module, str]:
    return {
        inner: pattern
        for pattern in patterns
        for name, module in model.named_modules(remove_duplicate=False)
        if fnmatchcase(name, pattern)
        for inner in module.modules()
    }


def _norm_patches(
    model: nn.Module, options: Options, excluded: dict[nn.Module, str]
) -> Iterator[tuple[nn.Module, Patch | str]]:
    """Each norm's patch, or the reason for leaving it alone."""
    for module in model.modules():
        original = type(module)
        named_norm = bool(NORM_NAME.search(original.__name__))
        try:
            require_candidate(module)
            configuration, _ = recognised(module)
        except Unrecognised as failure:
            only_holds_norms = module._modules and not own_tensors(module)
            if failure.normalises or (named_norm and not only_holds_norms):
                yield module, f"{failure}. It runs unchanged; to speed it up, write it as a recipe of docs/numerics.md"
            continue

        if module in excluded:
            yield module, f"excluded by the pattern {excluded[module]!r}"
        elif has_foreign_forward(module):
            yield module, "something else has replaced its `forward`: undo that, then patch again"
        else:
            for tensor in own_tensors(module).values():
                if not tensor.is_meta and "_hf_hook" not in vars(module):
                    selection.check_device(options.backend, tensor.device)
            yield module, norm_patch(original, options, configuration)


def _block_patches(
    model: nn.Module, patches: dict[nn.Module, Patch | str], excluded: dict[nn.Module, str]
) -> list[tuple[nn.Module, Patch]]:
    found: list[tuple[nn.Module, Patch]] = []
    for module in model.modules():
        norms = frozenset(
            name
            for name, child in module._modules.items()
            if child is not None and isinstance(patches.get(child), Patch)
        )
        # Libraries unwrap and inspect the `forward` of a whole model, so it stays as it is.
        if not norms or module in excluded or hasattr(module, "save_pretrained") or has_foreign_forward(module):
            continue
        if has_add_to_fuse(type(module), norms):
            found.append((module, block_patch(type(module), norms)))
    return found
