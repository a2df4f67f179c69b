"""Finds which formula the installed torch uses on a GPU, where its releases differ. A trial call shows each.

A formula that is not listed here fails the self-check.
"""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import torch

from ...isolation import isolated
from ...program.operations import STATISTICS
from ...program.program import Program

CLAMPS = frozenset({"clamp_min", "clamp_max", "relu", "hardtanh"})
WITH_ERF = frozenset({"erf", "gelu", "gelu_backward"})


class Formulas(NamedTuple):
    """Each is False for a program that does not depend on it."""

    clamp_keeps_zeros: bool = False  # relu(-0) is -0
    merges_by_delta: bool = False  # LayerNorm merges two means as a + (b - a) * share, not as a weighted sum
    newer_erf: bool = False  # erf has the polynomials of CUDA 13.2, not of 13.0


@cache
def formulas_for(program: Program, device: torch.device) -> Formulas:
    operations = {step.operation for step in program.steps}
    return Formulas(
        bool(operations & CLAMPS) and _clamp_keeps_zeros(device),
        bool(operations & {"layer_mean", "layer_rstd"}) and _merges_by_delta(device),
        bool(operations & WITH_ERF) and _has_newer_erf(device),
    )


_floats = partial(torch.tensor, dtype=torch.float32)


def _clamp_keeps_zeros(device: torch.device) -> bool:
    with isolated(device):
        return bool(_floats(-0.0, device=device).relu().signbit())


def _merges_by_delta(device: torch.device) -> bool:
    # Two lanes get four columns each. Their weighted sum is exactly 2^-24, but their difference rounds to 2.
    with isolated(device):
        return STATISTICS["layer_mean"](_floats([[1 + 2**-23] * 4 + [-1] * 4], device=device), 1.0).item() == 0


def _has_newer_erf(device: torch.device) -> bool:
    with isolated(device):
        return _floats(0.875, device=device).erf().item() == float.fromhex("0x1.917248p-1")  # the older ends in 4a
