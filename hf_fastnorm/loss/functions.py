"""The two losses. Each gives None if its caller must run the original code, as it must for bad arguments.

They pick one log-probability from each row, and hand that column to the operation that stock ends with. So the sum
over rows, the mean's divisor and the error for a bad label are torch's own.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backends.cuda.log_softmax import address_of
from ..backends.interface import VECTOR_BYTES
from ..errors import Declined
from ..isolation import isolated
from ..modes import ThreadLocalDispatchMode, never_compiled, without_modes
from ..program.program import FLOAT_DTYPES
from ..runtime.operands import autocast_dtype, interception, why_not_plain
from .picking import pick
from .tally import LossTally

_nll_loss = torch.ops.aten.nll_loss_nd.default
_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}  # as the operator numbers them


@never_compiled
def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: Any, reduction: Any, widens: bool, tally: LossTally
) -> Tensor | None:
    """`F.cross_entropy`, of `logits.float()` if it `widens`."""

    def dtype() -> torch.dtype:
        device = logits.device
        return torch.float32 if widens else _softmax_dtype(device, logits.dtype, autocast_dtype(device.type))

    def require() -> None:
        _require_rows(logits, target)
        if logits.ndim != 2:
            raise Declined("the logits are not a matrix of tokens by classes")
        if type(ignore_index) is not int or type(reduction) is not str or reduction not in _REDUCTIONS:
            raise Declined("its ignore_index or reduction is unusual")
        _require_known_order(logits, dtype())

    with tally.deciding(cross_entropy, require) as serves:
        if not serves:
            return None
        # A good label becomes column 0, so that cannot be the ignored one. A bad label stays bad.
        ignored = ignore_index or 1
        columns = _to_first_column(target, logits).masked_fill(target == ignore_index, ignored)
        # Stock's cross-entropy never passes through `F.nll_loss`, which a program may have replaced.
        loss: Tensor = _nll_loss(pick(logits, target, dtype(), tally), columns, None, _REDUCTIONS[reduction], ignored)
        return loss


@never_compiled
def token_log_probs(logits: Tensor, target: Tensor, tally: LossTally) -> Tensor | None:
    def require() -> None:
        _require_rows(logits, target)
        _require_known_order(logits, torch.float32)
        if target.is_cpu and _to_first_column(target, logits).any():  # torch's message names the number of classes
            raise Declined("a target is out of range")

    with tally.deciding(token_log_probs, require) as serves:
        if not serves:
            return None
        picked = pick(logits, target, torch.float32, tally).view(*target.shape, 1)
        return picked.gather(-1, _to_first_column(target, logits).unsqueeze(-1)).squeeze(-1)


def _to_first_column(target: Tensor, logits: Tensor) -> Tensor:
    return target.masked_fill((target >= 0) & (target < logits.shape[-1]), 0)


def require_plain(tensor: Tensor) -> None:
    if reason := interception(()) or why_not_plain(tensor):
        raise Declined(reason)


def _require_rows(logits: Tensor, target: Tensor) -> None:
    require_plain(logits)
    require_plain(target)
    if logits.dtype not in FLOAT_DTYPES:
        raise Declined("the logits are not float32, float16 or bfloat16")
    if logits.ndim < 2 or (target.dtype, target.shape, target.device) != (
        torch.int64,
        logits.shape[:-1],
        logits.device,
    ):
        raise Declined("the target is not one int64 label for each row, on the logits' device")
    if not logits.numel() or logits.shape[-1] < 2:
        raise Declined("there are no rows, or fewer than two classes")


def _require_known_order(logits: Tensor, dtype: torch.dtype) -> None:
    """On a GPU the order of a row's sum depends on its address, which a saved copy would not keep."""
    is_read_in_place = logits.dtype == dtype and logits.is_contiguous()
    if is_read_in_place and not logits.is_cpu and address_of(logits) % VECTOR_BYTES:
        raise Declined("the logits do not start on a 16-byte boundary")


class _SoftmaxSpy(ThreadLocalDispatchMode):
    dtype: torch.dtype | None = None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._log_softmax.default and not args[2]:
            self.dtype = args[0].dtype
        return operator(*args, **(kwargs or {}))


@cache
def _softmax_dtype(device: torch.device, dtype: torch.dtype, autocast: torch.dtype | None) -> torch.dtype:
    """Autocast widens the logits on some devices, and on others only the log-probabilities. So ask torch."""
    if autocast is None or dtype == torch.float32:
        return dtype
    with without_modes(), isolated(device, keep_autocast=True), _SoftmaxSpy() as spy:
        F.cross_entropy(torch.zeros(1, 2, dtype=dtype, device=device), torch.zeros(1, dtype=torch.int64, device=device))
    if not isinstance(spy.dtype, torch.dtype):
        raise Declined("under autocast torch computes it in a way that is not known here")
    return spy.dtype
