"""Picks one log-probability from each row of logits, with gradients. All of the loss's work on whole rows is here."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..backends import cuda
from ..backends.cuda import log_softmax
from ..errors import BackendFailure, Declined, warn_once
from ..modes import never_compiled
from ..runtime.autograd import BY_TORCH, Substitute
from ..runtime.checkpoints import saving_hooks
from ..runtime.operands import interception, needs_gradients
from . import pieces
from .tally import LossTally

IN_PIECES = "torch in pieces"


class _Way(NamedTuple):
    dtype: torch.dtype  # of the log-probabilities
    kernels: log_softmax.Kernels | None
    calls: Counter[str]
    is_hooked: bool  # a saved-tensor hook may keep what is saved


def pick(logits: Tensor, targets: Tensor, dtype: torch.dtype, tally: LossTally) -> Tensor:
    """`logits.to(dtype).log_softmax(-1)` at each row's target, as one column. It is arbitrary for a target outside."""
    way = _Way(dtype, _kernels_for(logits, dtype, tally.options.backend), tally.calls, saving_hooks() is not None)
    targets = targets.reshape(-1, 1).contiguous()
    tally.calls[cuda.NAME if way.kernels else IN_PIECES] += 1
    if needs_gradients((logits,)):
        picked: Tensor = _Pick.apply(logits, targets, way)[0]
        return picked
    return way.kernels.forward(logits, targets)[0].to(dtype) if way.kernels else pieces.forward(logits, targets, dtype)


def _kernels_for(logits: Tensor, dtype: torch.dtype, backend: str) -> log_softmax.Kernels | None:
    if not logits.is_cuda or torch.version.cuda is None or backend not in ("auto", cuda.NAME):
        return None
    try:
        return log_softmax.kernels_for(logits, dtype)
    except BackendFailure as failure:
        if backend != "auto":
            raise RuntimeError(f"the {cuda.NAME} back end cannot run: {failure}") from failure
        warn_once(cuda.NAME, f"not using the {cuda.NAME} back end: {failure}. Results stay correct.")
    except Declined:
        pass
    return None


class _Pick(torch.autograd.Function):
    """What it saves of the logits is outside the graph, so that they can be freed. A second derivative must still
    reach them: it goes through the second output, `link`, which has their shape and no memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, way: _Way) -> tuple[Tensor, Tensor]:
        # Stock saves the log-probabilities, so a program may edit its logits. The gradient later overwrites this copy.
        values = torch.empty_like(logits, memory_format=torch.contiguous_format)
        if way.kernels is None:
            picked, statistics = pieces.forward(values.copy_(logits), targets, way.dtype), None
        else:  # the kernel reads the logits anyway, so it writes the copy
            picked, statistics = way.kernels.forward(logits, targets, values)
        link = logits.new_empty_strided(logits.shape, (0,) * logits.ndim)
        ctx.way = way
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(values, targets, statistics, link)
        return picked.to(way.dtype), link

    @staticmethod
    @never_compiled
    def backward(ctx: Any, grad: Tensor | None, through_link: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return through_link, None, None
        result = _backward(ctx, grad)
        return result if through_link is None else result + through_link, None, None


def _backward(ctx: Any, grad: Tensor) -> Tensor:
    logits, targets, statistics, link = ctx.saved_tensors
    _, kernels, calls, is_hooked = ctx.way
    if reason := "a second derivative may be taken" if torch.is_grad_enabled() else interception((grad,)):
        calls[BY_TORCH + reason] += 1
        return pieces.backward_at_once(
            Substitute.apply(link, logits) if torch.is_grad_enabled() else logits, targets, grad
        )

    overwrites = not is_hooked and not _compat.task_keeps_graph()
    result: Tensor = logits if overwrites else torch.empty_like(logits, memory_format=torch.contiguous_format)
    if kernels and log_softmax.can_read(logits):
        calls[f"{cuda.NAME} backward"] += 1
        kernels.backward(logits, targets, statistics, grad, result)
    else:
        calls[f"{IN_PIECES} backward"] += 1
        pieces.backward(logits, targets, grad, result)
    return result
