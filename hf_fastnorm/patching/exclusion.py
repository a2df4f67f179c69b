"""Finds the modules that `exclude` names."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn


def excluded_modules(model: nn.Module, patterns: Iterable[str]) -> dict[nn.Module, str]:
    """Each module that matches a pattern, or lies inside one that does, with that pattern."""
    named = dict(model.named_modules(remove_duplicate=False))
    excluded: dict[nn.Module, str] = {}
    for pattern in patterns:
        matches = [module for name, module in named.items() if fnmatchcase(name, pattern)]
        if not matches:
            nearest = ", ".join(map(repr, _nearest(pattern, named)))
            hint = f" The nearest names are {nearest}." if nearest else ""
            # The third frame is the caller of `patch_model`.
            warnings.warn(f"hf_fastnorm: the exclude pattern {pattern!r} matches no module.{hint}", stacklevel=3)
        excluded.update((inner, pattern) for module in matches for inner in module.modules())
    return excluded


def without_layer_numbers(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    """A pattern often gives only the end of a name, so it is held against as many parts as it has itself."""
    parts = pattern.lstrip("*.").split(".")
    has_numbers = any(map(str.isdecimal, parts))
    by_ending: dict[str, dict[str, None]] = {}
    for name in filter(None, names):
        name = name if has_numbers else without_layer_numbers(name)
        by_ending.setdefault(".".join(name.split(".")[-len(parts) :]), {})[name] = None
    return [name for ending in get_close_matches(".".join(parts), by_ending, cutoff=0) for name in by_ending[ending]][
        :3
    ]
