"""Probes: small tensors that are laid out like real ones, so that one run serves every batch size and length.

Each leading size is replaced by a prime. Whatever number a run shows, such as a size or a stride of a result, then
tells by its factors what it would be at full size.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat import storage_of
from ..errors import Declined

PRIMES = (5, 7, 11, 13, 17, 19, 23, 29)
LARGEST_KEPT = 4  # code may pick from so short a dimension, as it does from three axes of position
LARGEST_PROBE = 1 << 24


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    overlaps: bool = False  # the real tensor's rows do, and the probe's do not
    loose: bool = False  # the real tensor has a stride that results may inherit, and that no factor stands for


class Scale:
    """Which prime stands for which size. `numbers` says the same of any constants that were replaced by probes."""

    def __init__(self, primes: Sequence[int] = PRIMES, numbers: Mapping[float, float] | None = None) -> None:
        self.primes, self.numbers = tuple(primes), numbers or {}
        self._prime_of: dict[int, int] = {}

    @classmethod
    def avoiding(cls, widths: Iterable[int]) -> Scale:
        """The last dimension keeps its size, so no prime may divide it."""
        product = math.prod({*widths} - {0})
        return cls([prime for prime in PRIMES if product % prime])

    def is_scaled(self, number: int) -> bool:
        return number > 0 and any(number % prime == 0 for prime in self._prime_of.values())

    def grow(self, number: int) -> int:
        """What a size or stride of a decomposition is at full size."""
        factor = 1
        for size, prime in self._prime_of.items():
            while number > 0 and number % prime == 0:
                number, factor = number // prime, factor * size
        return number * factor

    def grow_all(self, numbers: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self.grow, numbers))

    def shrink(self, tensor: Tensor) -> Layout:
        """The dimensions lie in memory in the same order, with gaps and broadcasts in the same places."""
        sizes, strides = tensor.shape, tensor.stride()
        if strides == (1,):  # a weight
            return Layout(tuple(sizes), strides)
        shape = (*map(self._prime_for, sizes[:-1]), *sizes[-1:])
        shrunk, overlaps, loose = {0: 0}, False, False
        reach = small_reach = 1  # the stride of the next dimension if there is no gap
        for stride, size, small_size in sorted(zip(strides, sizes, shape, strict=True)):
            if stride not in shrunk:
                shrunk[stride] = small_reach if stride <= reach else 2 * max(small_reach, *shrunk.values())
                loose |= size == 1 and stride != reach
            if stride and size > 1:
                overlaps |= stride < reach
                reach, small_reach = stride * size, shrunk[stride] * small_size
        return Layout(shape, tuple(shrunk[stride] for stride in strides), overlaps, loose)

    def _prime_for(self, size: int) -> int:
        if size > LARGEST_KEPT and size not in self._prime_of:
            if len(self._prime_of) == len(self.primes):
                raise Declined("its tensors have too many dimensions")
            self._prime_of[size] = self.primes[len(self._prime_of)]
        return self._prime_of.get(size, size)


def seeded(layout: Layout, dtype: torch.dtype, device: torch.device, seed: int) -> Tensor:
    """A probe with random values, which leaves the global random state alone."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    if max(span, math.prod(layout.shape)) > LARGEST_PROBE:
        raise Declined("its tensors are too wide, or have too many dimensions")
    noise = torch.empty(span, dtype=torch.float32, device=device)
    noise.uniform_(-4, 4, generator=torch.Generator(device).manual_seed(seed))
    values = (noise if dtype.is_floating_point else noise * 30).to(dtype)
    return values.as_strided(layout.shape, layout.strides).detach()


class Parked:
    """Probes whose memory has been given up, and whose values wait on the host.

    `torch.compile`'s CUDA graphs raise if an operator leaves anything allocated on the GPU.
    """

    def __init__(self, probes: Iterable[Tensor]) -> None:
        storages = {storage_of(probe): probe.untyped_storage() for probe in probes}
        self._values = [
            (storage, torch.UntypedStorage(storage.nbytes(), device="cpu")) for storage in storages.values()
        ]
        self._lock = threading.RLock()
        for storage, values in self._values:
            values.copy_(storage)
            storage.resize_(0)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with self._lock:
            try:
                for storage, values in self._values:
                    storage.resize_(values.nbytes())
                    storage.copy_(values)
                yield
            finally:
                for storage, _ in self._values:
                    storage.resize_(0)


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor is contiguous once its dimensions are put in the order of memory."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != reach:
            return False
        reach *= size
    return True
