"""What a trace calls in the place of `scaled_dot_product_attention`, and of the `cat`s that feed it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import Declined, ignoring
from .buckets import Buckets, buckets_for
from .kinds import CUDNN, PIECE, AttentionOptions, kind_of, moves_in_pieces
from .padding import laid_out, padded_attention, torch_attention

MAX_KNOWN = 1024  # layouts


class Attention:
    """Pads only for cuDNN, which builds a plan for each length in each thread. Like layers share one.

    The trace's guard holds torch's settings and the tensors' dtypes.
    """

    __name__ = "attention"

    def __init__(self, options: AttentionOptions, traced_length: int) -> None:
        self.options, self._traced_length = options, traced_length
        self._known: dict[Hashable, Buckets | str] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        # The traced length has its plan, and may well be the only one. Then padding would only cost.
        if keys.shape[-2] == self._traced_length:
            return torch_attention(query, keys, values, mask, self.options)
        return self.run(self.buckets(query, keys, values, mask, is_step=False), False, query, keys, values, mask)

    def buckets(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, is_step: bool) -> Buckets | str:
        """Or why there are none."""
        tensors = (query, keys, values) if mask is None else (query, keys, values, mask)
        key = is_step, *[(each.dtype, each.shape, each.stride()) for each in tensors]
        if (found := self._known.get(key)) is None:
            try:
                found = buckets_for(kind_of(query, keys, values, mask, self.options, is_step))
            except Declined as reason:
                found = str(reason)
            if len(self._known) > MAX_KNOWN:
                self._known.clear()
            self._known[key] = found
        return found

    def run(
        self, buckets: Buckets | str, is_step: bool, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> Tensor:
        if isinstance(buckets, Buckets) and buckets.kind.backend == CUDNN:
            with ignoring(Declined):
                bucket = buckets.at(length := keys.shape[2], is_step)
                result = padded_attention(bucket.kind, bucket.end, query, keys, values, mask)
                return laid_out(result, bucket.result, length)
        return torch_attention(query, keys, values, mask, self.options)


class StepForm(NamedTuple):
    """What a decoding step's attention is like at any length."""

    buckets: Buckets
    new_shape: torch.Size  # of the rows that it appends


class CachedAttention:
    """Appends to a cache's keys and values, repeats their heads, and attends.

    Gives the result, the longer keys and values, and its `StepForm` or why it has none.
    """

    __name__ = "cached_attention"

    def __init__(self, attention: Attention, repeats: int) -> None:
        self._attention, self._repeats = attention, repeats

    def __call__(
        self, query: Tensor, new_keys: Tensor, new_values: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, StepForm | str]:
        joined = torch.cat([keys, new_keys], 2), torch.cat([values, new_values], 2)
        arguments = query, self._repeated(joined[0]), self._repeated(joined[1]), mask
        buckets = self._attention.buckets(*arguments, is_step=True)
        form = buckets if isinstance(buckets, str) else StepForm(buckets, new_keys.shape)
        parts = query, new_keys, new_values, keys, values
        is_plain = all(each.dtype == query.dtype and moves_in_pieces(each) for each in parts)
        if not is_plain or new_keys.shape != new_values.shape or any(each.data_ptr() % PIECE for each in parts):
            form = "its cache is not aligned, or has another dtype"
        return self._attention.run(buckets, True, *arguments), *joined, form

    def _repeated(self, tensor: Tensor) -> Tensor:
        return tensor if self._repeats == 1 else repeated_heads(tensor, self._repeats)


def repeated_heads(tensor: Tensor, repeats: int) -> Tensor:
    """With the strides that Transformers gets: of a single head it is a view."""
    batch, heads, length, width = tensor.shape
    return tensor[:, :, None].expand(batch, heads, repeats, length, width).reshape(batch, -1, length, width)
