"""Torch's own `log_softmax`, a few rows at a time. Rows do not affect each other, so the bits are the same."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .. import _compat

# The logits in one piece: on a CPU few enough to stay in the cache, elsewhere enough to fill the device.
CPU_PIECE, DEVICE_PIECE = 1 << 18, 1 << 26
# On a GPU the order of a row's sum depends on its address, modulo 16 bytes. That repeats after this many rows.
ALIGNED_ROWS = 8


def forward(logits: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's log-probability of its target, computed in `dtype`. `targets` and the result have one column."""
    columns, picked = _inside(targets, logits), logits.new_empty(targets.shape, dtype=dtype)
    for rows, log_probs in _log_softmax_in_pieces(logits, dtype):
        torch.gather(log_probs, 1, columns[rows], out=picked[rows])
    return picked


def backward(logits: Tensor, targets: Tensor, grad: Tensor, result: Tensor) -> None:
    """`result` has no gaps. It may be `logits`."""
    columns, result = _inside(targets, logits), result.view(len(targets), -1)
    for rows, log_probs in _log_softmax_in_pieces(logits, grad.dtype):
        result[rows] = _gradient(log_probs, columns[rows], grad[rows])


def backward_at_once(logits: Tensor, targets: Tensor, grad: Tensor) -> Tensor:
    """Stock's operations, which autograd can differentiate again and `vmap` can batch."""
    log_probs = _compat.log_softmax(logits.to(grad.dtype).reshape(len(targets), -1), 1, False)
    return _gradient(log_probs, _inside(targets, logits), grad).to(logits.dtype).view(logits.shape)


def _gradient(log_probs: Tensor, columns: Tensor, grad: Tensor) -> Tensor:
    incoming = grad.new_zeros(log_probs.shape).scatter_(1, columns, grad)
    return _compat.log_softmax_backward_data(incoming, log_probs, 1, log_probs.dtype)


def _inside(targets: Tensor, logits: Tensor) -> Tensor:
    """An ignored target may have any value. What is picked for it is never read, and its gradient is 0."""
    return targets.clamp(0, logits.shape[-1] - 1)


def _log_softmax_in_pieces(logits: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    width = logits.shape[-1]
    count = logits.numel() // width
    wanted = max(CPU_PIECE // width, torch.get_num_threads()) if logits.is_cpu else DEVICE_PIECE // width + 1
    step = -(-wanted // ALIGNED_ROWS) * ALIGNED_ROWS
    for start in range(0, count, step):
        rows = slice(start, min(start + step, count))
        yield rows, _compat.log_softmax(_rows_of(logits, rows).to(dtype), 1, False)


def _rows_of(logits: Tensor, rows: slice) -> Tensor:
    if logits.is_contiguous():
        return logits.view(-1, logits.shape[-1])[rows]
    numbers, indices = torch.arange(rows.start, rows.stop, device=logits.device), list[Tensor]()
    for size in reversed(logits.shape[:-1]):
        indices.insert(0, numbers % size)
        numbers = numbers // size
    return logits[tuple(indices)]
