"""What "the same bits" means: -0 is not +0, and any NaN equals any NaN."""

from __future__ import annotations

import torch
from torch import Tensor

from .isolation import beside_captures

_INTEGERS = {torch.float32: torch.int32, torch.float16: torch.int16, torch.bfloat16: torch.int16}


def differing(a: Tensor, b: Tensor) -> Tensor:
    """Where two tensors of one shape and dtype differ."""
    if a.is_complex():
        return differing(a.real, b.real) | differing(a.imag, b.imag)
    if not a.is_floating_point():
        return a != b
    if a.element_size() == 1:  # torch has few operations on 8-bit floats
        a, b = a.float(), b.float()
    return ((a != b) | (torch.signbit(a) != torch.signbit(b))) & ~(a.isnan() & b.isnan())


def same_bits(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    integers = None if a.is_neg() or b.is_neg() else _INTEGERS.get(a.dtype)  # equal integers are the quick answer
    with beside_captures(a.device):
        return (integers is not None and torch.equal(a.view(integers), b.view(integers))) or not differing(a, b).any()
