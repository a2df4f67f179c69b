"""Compares padded attention with torch's call at the true length, on random data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...bits import differing
from .kinds import AttentionKind, Geometry
from .padding import padded_attention, torch_attention

# Another order of summing in float32 changes about one in 30,000 results, once they are rounded to bfloat16.
ELEMENTS = 1 << 19
MAX_TRIALS, REPEATS = 2048, 16


def result_if_equal(kind: AttentionKind, length: int, end: int, elements: int = ELEMENTS) -> Geometry | None:
    """The layout of torch's result, or None if padding this length to `end` changes a bit."""
    trials = min(max(elements // math.prod(kind.query.at(length)[0]), 1), MAX_TRIALS)
    draw = partial(_random, torch.Generator(kind.device).manual_seed(length), kind, length)
    (keys,), (values,) = draw(kind.keys), draw(kind.values)
    masks = [None] if kind.mask is None else [*_masks(kind, length, draw(kind.mask, 3))]
    calls = [(query, keys, values, masks[0]) for query in draw(kind.query, trials)]
    calls += [(*calls[0][:3], mask) for mask in masks[1:]]

    true, padded = partial(torch_attention, options=kind.options), partial(padded_attention, kind, end)
    expected, found = [true(*call) for call in calls], [padded(*call) for call in calls]
    differs = differing(torch.stack(expected), torch.stack(found))
    for (trial,) in differs.flatten(1).any(1).nonzero().tolist():
        if not _is_torchs_own_noise(partial(true, *calls[trial]), partial(padded, *calls[trial]), differs[trial]):
            return None
    return Geometry.of(expected[0], [2] * kind.pads_queries)


def _is_torchs_own_noise(true: Callable[[], Tensor], padded: Callable[[], Tensor], places: Tensor) -> bool:
    """cuDNN does not always repeat itself. Then, in each of these places, some repetitions of the two calls agree."""
    expected, found = (torch.stack([call()[places] for _ in range(REPEATS)]) for call in (true, padded))
    return not torch.stack([differing(expected, each).all(0) for each in found]).all(0).any()


def _random(
    generator: torch.Generator, kind: AttentionKind, length: int, layout: Geometry, count: int = 1
) -> list[Tensor]:
    shape, strides = layout.at(length)
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    data = torch.randn(count, math.ceil(span / 256) * 256, generator=generator, dtype=kind.dtype, device=kind.device)
    return [row.as_strided(shape, strides) for row in data]


def _masks(kind: AttentionKind, length: int, randoms: list[Tensor]) -> Iterator[Tensor]:
    """They hide scattered keys, the first half too, and all."""
    for random, hidden in zip(randoms, (0, length // 2, length), strict=True):
        flat = random.as_strided((random.untyped_storage().nbytes() // random.itemsize,), (1,), 0)
        lowest = torch.finfo(kind.dtype).min
        mask = flat > -1 if kind.mask_dtype == torch.bool else flat.masked_fill(flat < -1, lowest)
        mask = mask.as_strided(random.shape, random.stride(), random.storage_offset())
        mask[..., :hidden].fill_(False if kind.mask_dtype == torch.bool else lowest)
        yield mask
