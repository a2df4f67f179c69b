"""Cases that time the norms' neighbours, activations and rotary embeddings, against a copy of the bytes they move.

Each is a small module that is written as models write it, with the projections left out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import patch_model
from .._compat import tree_leaves
from . import peers
from .operations import EPS, LARGE, Cases, compiled, copying, large_size, random, rotating
from .timing import OURS, STOCK, Case, Work


class _MLP(nn.Module):
    def __init__(self, activation: str) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Identity(), nn.Identity(), nn.Identity()
        self.act_fn = ACT2FN[activation]


class PlainMLP(_MLP):
    def forward(self, up: Tensor) -> Tensor:
        # A view stands for the projection's result, which nothing else holds.
        return self.down_proj(self.act_fn(self.up_proj(up).view_as(up)))


class GatedMLP(_MLP):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(self.act_fn(self.gate_proj(gate)) * self.up_proj(up))


class JointMLP(_MLP):
    def forward(self, both: Tensor) -> Tensor:
        gate, up = self.up_proj(both).chunk(2, dim=-1)
        return self.down_proj(up * self.act_fn(gate))


def _swap_halves(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def _swap_neighbours(x: Tensor) -> Tensor:
    return torch.stack((-x[..., 1::2], x[..., ::2]), dim=-1).flatten(-2)


def rotary_on_halves(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return query * cos + _swap_halves(query) * sin, key * cos + _swap_halves(key) * sin


def rotary_on_neighbours(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return query * cos + _swap_neighbours(query) * sin, key * cos + _swap_neighbours(key) * sin


def rotary_on_three_axes(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Time, height and width each turn a section of a head."""
    cos, sin = (
        torch.cat([section[index % 3] for index, section in enumerate(table.split([16, 24, 24] * 2, dim=-1))], dim=-1)
        for table in (cos, sin)
    )
    return rotary_on_halves(query, key, cos, sin)


class HalvesAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        query, key = rotary_on_halves(query, key, cos, sin)
        return query, key


class NeighboursAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        query, key = rotary_on_neighbours(query, key, cos, sin)
        return query, key


class ThreeAxesAttention(nn.Module):
    def forward(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        query, key = rotary_on_three_axes(query, key, cos, sin)
        return query, key


class _Normed(nn.Module):
    def __init__(self, width: int) -> None:
        from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm

        super().__init__()
        self.q_norm, self.k_norm = Qwen3RMSNorm(width, EPS), Qwen3RMSNorm(width, EPS)


class HeadNorms(_Normed):
    def forward(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(query).transpose(1, 2), self.k_norm(key).transpose(1, 2)


class NormedAttention(_Normed):
    def forward(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        query = self.q_norm(query).transpose(1, 2)
        key = self.k_norm(key).transpose(1, 2)
        query, key = rotary_on_halves(query, key, cos, sin)
        return query, key


class Neighbour(NamedTuple):
    module: Callable[[], nn.Module]
    shapes: Sequence[tuple[int, ...]]  # of the inputs that get a gradient
    table_shape: tuple[int, ...] | None = None  # of cos and sin
    liger: Callable[[nn.Module], Callable[..., Any]] | None = None  # Liger's replacement for that module
    # How often the backward pass's kernels move tensors of the inputs' size, besides reading the results' gradients.
    # Most read the inputs and write their gradients.
    backward_moves: int = 2


def activations(values: int) -> dict[str, Neighbour]:
    def gated(activation: str, width: int, **others: Any) -> Neighbour:
        return Neighbour(partial(GatedMLP, activation), [(-(-values // width), width)] * 2, **others)

    return {
        "gated SiLU": gated("silu", 14336, liger=lambda _: peers.liger_gated("silu")),
        "gated tanh GELU": gated("gelu_pytorch_tanh", 6912, liger=lambda _: peers.liger_gated("gelu")),
        "gated exact GELU": gated("gelu", 3072),
        "gated SiLU of a joint projection": Neighbour(partial(JointMLP, "silu"), [(-(-values // 8192), 2 * 8192)]),
        "GPT-2's GELU": Neighbour(partial(PlainMLP, "gelu_new"), [(-(-values // 3072), 3072)]),
    }


def rotary_embeddings(values: int) -> dict[str, Neighbour]:
    def heads(module: Callable[[], nn.Module], query_heads: int, axes: int = 1, **others: Any) -> Neighbour:
        length = max(values // (8 * query_heads * 128), 1)
        table = {0: None, 1: (1, length, 128)}.get(axes, (axes, 1, length, 128))
        return Neighbour(module, [(8, length, query_heads, 128), (8, length, 8, 128)], table, **others)

    return {
        "rotary on halves": heads(HalvesAttention, 32, liger=peers.liger_rotary, backward_moves=1),
        "rotary on neighbours": heads(NeighboursAttention, 32, backward_moves=1),
        "rotary on three axes": heads(ThreeAxesAttention, 32, axes=3, backward_moves=1),
        "Q/K norm": heads(partial(HeadNorms, 128), 16, axes=0),
        # Backward these are two kernels: one writes the gradient between them, and the other reads it.
        "Q/K norm + rotary": heads(partial(NormedAttention, 128), 16, liger=peers.liger_rotary, backward_moves=4),
    }


def case_of(neighbour: Neighbour, backward: bool, device: torch.device) -> Case:
    stock = neighbour.module().to(device, torch.bfloat16)
    parameters = [nn.init.normal_(parameter) for parameter in stock.parameters()]
    functions: dict[str, Callable[..., Any]] = {
        STOCK: stock,
        OURS: patch_model(peers.sharing_weights(stock)),
        peers.COMPILED: compiled(peers.sharing_weights(stock)),
    }
    if neighbour.liger and peers.has_liger(device):
        functions[peers.LIGER] = neighbour.liger(stock)

    tables = [random(device, *neighbour.table_shape) for _ in range(2)] if neighbour.table_shape else []
    input_sets = [[random(device, *shape) for shape in neighbour.shapes] for _ in range(2)]
    outputs = tree_leaves(stock(*input_sets[0], *tables))
    gradient_sets = [[torch.randn_like(each) for each in outputs] for _ in input_sets]

    # Each contender gets tensors of its own, since Liger overwrites what it is given.
    def forward_pass(function: Callable[..., Any]) -> Work:
        return rotating(function, [[*map(torch.clone, inputs), *tables] for inputs in input_sets])

    def backward_pass(function: Callable[..., Any]) -> Work:
        graphs = []
        for inputs, gradients in zip(input_sets, gradient_sets, strict=True):
            leaves = [each.clone().requires_grad_() for each in inputs]
            with torch.enable_grad():
                graphs.append([function(*leaves, *tables), leaves + parameters, list(map(torch.clone, gradients))])
        return rotating(partial(torch.autograd.grad, retain_graph=True), graphs)

    input_moves = neighbour.backward_moves if backward else 1
    moved_bytes = sum(each.nbytes for each in (*input_sets[0] * input_moves, *outputs, *tables))
    contenders = {name: (backward_pass if backward else forward_pass)(each) for name, each in functions.items()}
    return Case({**contenders, "copy": copying(moved_bytes, device)}, large_size(device)[2])


def _cases(neighbours_of: Callable[[int], dict[str, Neighbour]], device: torch.device) -> Cases:
    for name, neighbour in neighbours_of(LARGE if device.type == "cuda" else 2**21).items():
        size = " x ".join(map(str, neighbour.shapes[0]))
        yield f"{name}, {size}", partial(case_of, neighbour, False, device)
        yield f"{name}, backward, {size}", partial(case_of, neighbour, True, device)


activation_cases = partial(_cases, activations)
rotary_cases = partial(_cases, rotary_embeddings)
