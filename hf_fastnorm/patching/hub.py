"""Hub kernels: the `forward`s that the `kernels` library puts on modules, by default in Transformers 5.27."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterator
from functools import cache
from types import MethodType
from typing import Any

from torch import nn

REPOSITORY = "_kernel_repo"  # where `kernels` notes the origin of a module's kernel


def can_get_hub_kernel(module: nn.Module) -> bool:
    return hasattr(type(module), "kernel_layer_name")


def is_hub_kernel(module: nn.Module, forward: Any) -> bool:
    """Goes by the layers that `kernels` has loaded, since other libraries bind a `forward` in just the same way."""
    if type(forward) is not MethodType or forward.__self__ is not module or not can_get_hub_kernel(module):
        return False
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    loaded = getattr(decorator, "__globals__", {}).get("_CACHED_LAYER", {})
    return any(layer.forward is forward.__func__ for layer in list(loaded.values()))


def runs_hub_kernel(module: nn.Module) -> bool:
    return any(is_hub_kernel(module, vars(module).get(name)) for name in ("forward", "_old_forward"))


def hub_kernels_in(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Where a Hub kernel runs, and its name. A module keeps those of the functions that it calls in `_kernel_funcs`."""
    for name, module in model.named_modules():
        functions = vars(module).get("_kernel_funcs", {})
        holders = {name: module, **{f"{name}.{key}".lstrip("."): holder for key, holder in functions.items()}}
        for place, holder in holders.items():
            if runs_hub_kernel(holder):
                yield place, str(holder.kernel_layer_name)


@cache
def announce_take_over() -> None:
    """Once in a process. It is logged, since a warning would stop a program that turns warnings into errors."""
    logging.getLogger("hf_fastnorm").warning(
        "hf_fastnorm: the patched modules no longer run their Hub kernels, and give the bits of the model's own "
        'PyTorch code. Pass hub_kernels="keep" to leave them.'
    )
