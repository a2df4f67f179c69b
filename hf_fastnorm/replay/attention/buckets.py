"""Finds which lengths can be padded to a common end with the same bits, and keeps that with the compiled kernels."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch

from ...backends.cuda import kernel_cache, nvrtc
from ...debug import debug
from ...errors import Declined, NotNow, declining
from ...isolation import isolated
from ..flags import flags_for
from ..policy import LENGTHS_BEFORE_A_SEARCH
from . import padding
from .comparison import ELEMENTS, result_if_equal
from .kinds import CUDNN, AttentionKind, Geometry

BLOCK = 128  # lengths that are searched together. Mostly they are one bucket.
MAX_IN_A_BLOCK = 4
PAUSE = 4096  # calls without a search, after one has run out of memory
# A search looks only at a bucket's ends. With these compute capabilities cuDNN has treated the lengths between them
# alike wherever that was tried: docs/numerics.md says how far that is.
SWEPT = {(9, 0)}

_NO_MEMORY = "there was no memory to check its padding"


@dataclass(frozen=True, eq=False)
class Bucket:
    kind: AttentionKind
    first: int
    end: int  # its last length, to which the others are padded
    result: Geometry


class Buckets:
    """Of one kind of attention, under one set of torch's settings."""

    def __init__(self, kind: AttentionKind, settings: str) -> None:
        self.kind, self._settings, self._pause = kind, settings, 0
        self._blocks: dict[int, list[Bucket] | str] = {}  # or why it could not be searched
        self._asked = defaultdict[int, set[int]](set)

    def at(self, length: int, is_growing: bool) -> Bucket:
        """Raises `Declined`. A search costs several of cuDNN's plans, so it waits unless more lengths will follow."""
        block = (length - 1) // BLOCK
        if (found := self._blocks.get(block)) is None:
            if self._pause:
                self._pause = max(self._pause - 1, 0)
                raise NotNow(_NO_MEMORY)
            if length in self._asked[block] and not is_growing:
                raise NotNow("such lengths had not come often enough")
            self._asked[block].add(length)
            is_due = is_growing or len(self._asked[block]) > LENGTHS_BEFORE_A_SEARCH
            found = self._blocks[block] = self._load(block, is_due)
        if isinstance(found, str):
            raise Declined(found)
        for bucket in found:
            if bucket.first <= length <= bucket.end:
                return bucket
        raise Declined("padding changes its bits at some lengths")

    def _load(self, block: int, may_search: bool) -> list[Bucket] | str:
        kind, first, last = self.kind, max(block * BLOCK + 1, 2), (block + 1) * BLOCK

        def search() -> bytes:
            if not may_search:
                raise NotNow("such lengths had not come often enough")
            found = buckets_in(kind, first, last)
            return json.dumps([(each.first, each.end, each.kind.hidden_score, each.result) for each in found]).encode()

        if reason := objection(kind):
            return reason
        if padding.padded_bytes(kind, last) > padding.MAX_PADDED_BYTES:
            return "it is too large to pad"
        try:
            with isolated(kind.device), declining("its padding could not be checked"):
                key = repr((kind, first, last, self._settings, _platform(kind.device), ELEMENTS))
                stored = json.loads(kernel_cache.cached(key, search))
        except torch.OutOfMemoryError:
            self._pause = PAUSE
            raise NotNow(_NO_MEMORY) from None
        except NotNow:
            raise
        except Declined as reason:
            return str(reason)
        debug(f"attention has the buckets {[each[:2] for each in stored]} from {first} to {last}", kind)
        return [
            Bucket(kind._replace(hidden_score=score), start, end, Geometry(tuple(sizes), tuple(map(tuple, strides))))
            for start, end, score, (sizes, strides) in stored
        ]


def buckets_for(kind: AttentionKind) -> Buckets:
    """Under torch's present settings."""
    return _shared(kind, repr([read() for read in flags_for(["attention"], kind.device)]))


_shared = lru_cache(maxsize=1024)(Buckets)


def objection(kind: AttentionKind) -> str | None:
    if kind.backend == CUDNN and torch.cuda.get_device_capability(kind.device) not in SWEPT:
        return "cuDNN's buckets have not been swept on this kind of GPU"
    return nvrtc.missing(kind.device)


def buckets_in(kind: AttentionKind, first: int, last: int) -> list[Bucket]:
    """Among these lengths."""
    found = _from_the_longest_down(kind, first, last)
    if not found and kind.mask_dtype == torch.bool and kind.backend == CUDNN:  # some releases of torch avoid infinity
        return _from_the_longest_down(kind._replace(hidden_score=torch.finfo(torch.float16).min), first, last)
    return found


def _from_the_longest_down(kind: AttentionKind, first: int, last: int) -> list[Bucket]:
    """Each bucket reaches as far as padding to its end gives torch's own bits."""
    found: list[Bucket] = []
    while last > first and len(found) < MAX_IN_A_BLOCK and (result := result_if_equal(kind, last, last)):
        agrees, low, high = partial(result_if_equal, kind, end=last), first, last
        if agrees(first) == result:
            high = first
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if agrees(middle) == result else (middle, high)
        if high == last:
            break
        found.append(Bucket(kind, high, last, result))
        last = high - 1
    return found


@cache
def _platform(device: torch.device) -> tuple[Any, ...]:
    gpu, cudnn = torch.cuda.get_device_properties(device), torch.backends.cudnn
    switches = sorted(item for item in os.environ.items() if "CUDNN" in item[0])
    return gpu.name, gpu.multi_processor_count, torch.__version__, cudnn.version(), switches
