"""Notices when someone has replaced a function of torch's that the reference calls.

The reference would then change along with the model, and the two would still match, though no kernel computes that.
"""

from __future__ import annotations

import os
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_USED_BY_THE_REFERENCE: dict[Any, tuple[str, ...]] = {
    torch: ("layer_norm", "rms_norm", "rsqrt", "sigmoid"),
    torch._C._nn: ("silu",),
    F: ("layer_norm", "rms_norm", "silu"),
    torch.Tensor: ("float", "to", "pow", "mean", "flatten", "unflatten", "__add__", "__radd__", "__sub__", "__mul__"),
}


def replaced_function() -> str | None:
    for owner, names in _USED_BY_THE_REFERENCE.items():
        for name in names:
            function = getattr(owner, name, None)
            if isinstance(function, FunctionType):  # a wrapper may have copied the name, but not the file
                from_torch = function.__code__.co_filename.startswith(_TORCH_FOLDER)
            else:
                from_torch = not hasattr(function, "__dict__")  # so it is written in C
            if not from_torch or getattr(function, "__name__", None) != name:
                return f"{owner.__name__}.{name}"
    return None
