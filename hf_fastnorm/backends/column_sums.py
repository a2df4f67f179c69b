"""The weight's gradient on a GPU, summed down the columns in eager's order without storing the products.

The backward kernel keeps eager's running sums, one row of them for each "chain"; csrc/cuda/column_sums.cu merges them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

import torch
from torch import Tensor

from ..bits import same_bits
from . import cuda_source, nvrtc
from .cuda_launch import Function
from .isolation import isolated
from .layout import Geometry, Operand
from .variant import FORWARD_SLOTS

CHAINS_PER_BLOCK = 16  # of eager's: four threads with four sums each
QUADS, WORKERS = 8, 64  # as in the kernel
WIDEST = 8192  # beyond, the running sums do not fit in registers beside the row


def eager_chains(rows: int, width: int, device: torch.device) -> int:
    """How many running sums eager keeps for each column."""
    properties = torch.cuda.get_device_properties(device)
    blocks_wanted = properties.multi_processor_count * (properties.max_threads_per_multi_processor // 128)
    rows_per_thread, column_blocks = -(-rows // 4), -(-width // 128)
    if rows_per_thread < 256:
        return CHAINS_PER_BLOCK
    filling = min(-(-blocks_wanted // column_blocks), -(-rows_per_thread // 16))
    return CHAINS_PER_BLOCK * max(filling, -(-rows_per_thread // 256))


@lru_cache(maxsize=4096)
def checked_chains(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> int:
    """The number of chains, if they serve such products and give eager's sums on seeded data. Otherwise 0."""
    splits_in_eager = rows * width * dtype.itemsize >= 2**31
    if width % 8 or not 128 <= width <= WIDEST or splits_in_eager:
        return 0
    chains = eager_chains(rows, width, device)
    if chains == CHAINS_PER_BLOCK:  # too few to keep the GPU busy
        return 0
    with isolated(device):
        generator = torch.Generator(device).manual_seed(0)
        products = torch.empty(rows, width, dtype=dtype, device=device).normal_(generator=generator).pow_(3)
        partial_sums = torch.zeros(chains, width, dtype=torch.float32, device=device)
        for part in products.split(chains):
            partial_sums[: len(part)] += part
        agrees = same_bits(merger(chains, width, device)(partial_sums), products.sum(0, dtype=torch.float32))
    return chains if agrees else 0


def merger(chains: int, width: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    operands = {"x": Operand(torch.float32, (width, 1)), "output": Operand(torch.float32, (0, 1))}
    geometry = Geometry((chains, width), operands, (0,))
    arguments, slots = geometry.pack(FORWARD_SLOTS, 0.0, 0.0, 0.0), bytes(map(FORWARD_SLOTS.index, operands))
    launch = _function(device).bind(-(-width // (4 * QUADS)), (QUADS, WORKERS), arguments, slots, bytes(2))

    def merge(partial_sums: Tensor) -> Tensor:
        sums = partial_sums.new_empty(width)
        launch(partial_sums, sums)
        return sums

    return merge


@cache
def _function(device: torch.device) -> Function:
    binary = nvrtc.cubin(cuda_source.COLUMN_SUMS, nvrtc.architecture(device))
    return Function.load(binary, "column_sums", device.index)._replace(overlaps=False)
