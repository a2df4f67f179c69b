"""Functions of one 16-bit number, as tables of torch's own results."""

from __future__ import annotations

import struct
from functools import cache

import torch
from torch import Tensor

from ...bits import same_bits
from ...isolation import isolated
from ...modes import without_modes
from ...program.operations import FUNCTIONS
from ...scope import Scope, scoped

CODES = 1 << 16
ONE_THREAD = 2048  # torch shares no kernel among threads up to so many elements
TAIL = 4  # so few elements fill no vector


@cache
def table(name: str, dtype: torch.dtype) -> Tensor | None:
    """The result for each code; then the same under `torch.set_flush_denormal(True)`.

    None unless torch's loops for whole vectors, for the end of a row and for strided tensors all agree.
    """
    if len(FUNCTIONS[name].parameters) != 1:
        raise ValueError(f"{name} takes more than one input, so no table can hold it: give it a rule of its own")
    with without_modes(), isolated(torch.device("cpu")):
        codes = torch.arange(CODES, dtype=torch.int32, device="cpu").to(torch.int16).view(dtype)
        whole, *others = (_results(name, each) for each in (codes.view(-1, 1), _spaced(codes, 1), _spaced(codes, TAIL)))
        return whole if all(same_bits(whole, each) for each in others) else None


def _spaced(values: Tensor, run: int) -> Tensor:
    """The same values with a gap after every `run` of them."""
    return values.view(-1, run).repeat(1, 2)[:, :run]


def _results(name: str, values: Tensor) -> Tensor:
    results = []
    for flush in (False, True):
        with _flushing(flush):
            results += [FUNCTIONS[name](piece) for piece in values.split(ONE_THREAD // values.shape[1])]
    return torch.cat(results).flatten()


@scoped
def _flushing(scope: Scope, flush: bool) -> None:
    """The setting is this thread's own, and torch has no way to read it."""
    (denormal,) = struct.unpack("d", struct.pack("q", 1))
    scope.set(torch.set_flush_denormal, flush, before=denormal == 0)
