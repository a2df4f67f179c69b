"""Finds the operators of torch's that a program has overridden through `torch.library`.

A trace names an operator, and a kernel does what torch's own implementation of it does. An override may do anything.
"""

from __future__ import annotations

import os
import re
import sys
from functools import partial

import torch

from .._compat import dispatch_dump, library_defs, library_impls

# Torch lists each registration from Python, as "aten/mean.dim/CPU", but keeps no count of changes. So we go by how many
# there are, and in case one has replaced another, by the numbers of definitions and of libraries: each holds the list.
REGISTRY_PROBES = (library_impls.__len__, library_defs.__len__, partial(sys.getrefcount, library_impls))

# The dispatch keys that a dense tensor on a CPU or GPU passes through.
_DENSE_KEYS = re.compile(r"(Autograd|Autocast)?(CPU|CUDA|XPU)?|Composite\w*Autograd\w*|ADInplaceOrView|BackendSelect")
_IN_NO_REGION = re.compile("mm|matmul|linear|attention|conv")
_TORCH = os.path.join(os.path.dirname(torch.__file__), "")

_last: tuple[tuple[int, ...], tuple[str, ...]] = ((), ())  # what the probes gave, and the names then


def overridden_operators() -> tuple[str, ...]:
    """Their names, such as "mean.dim". It is cheap enough for a guard while nothing is registered or removed."""
    global _last
    (seen, names), (implementations, definitions, libraries) = _last, REGISTRY_PROBES
    if (counts := (implementations(), definitions(), libraries())) != seen:
        found = (entry.split("/") for entry in library_impls.copy() if entry.startswith("aten/"))
        names = tuple(sorted({name for _, name, key in found if _DENSE_KEYS.fullmatch(key) and _is_foreign(name, key)}))
        _last = counts, names
    return names


def objection_to_overrides() -> str | None:
    """Why no kernel may run, if so. Any other operator counts, since torch's operators call one another."""
    for name in overridden_operators():
        if not _IN_NO_REGION.search(name):
            return f"aten::{name} has been overridden through torch.library"
    return None


def _is_foreign(name: str, key: str) -> bool:
    """Torch registers some of its own kernels from Python too. But its `library` module does so for the caller."""
    table = dispatch_dump(f"aten::{name}")
    return not re.search(rf"^{key}(\[alias\])?: registered at {re.escape(_TORCH)}(?!_?library)", table, re.MULTILINE)
