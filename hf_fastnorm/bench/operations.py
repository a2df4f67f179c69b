"""Cases that time one operation: the kernels, the host's cost of a call, and the backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops, patch_model
from . import peers
from .peers import COMPILED, LIGER, TORCH_RMS
from .timing import OURS, STOCK, Case, Clock, Work, gpu_clock, graph_clock, wall_clock

Cases = Iterator[
    tuple[str, Callable[[], Case | dict[str, Any]]]
]  # each is built when its turn comes, or measures itself

WIDTHS = (64, 128, 384, 768, 1152, 2048, 4096, 7168, 8192, 16384)
NORMS = ("RMSNorm", "add + RMSNorm", "LayerNorm", "add + LayerNorm")
LARGE = 2**26  # values: 128 MiB in bfloat16, several times the GPU's cache
EPS = 1e-6


def random(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def unit_rows(x: Tensor) -> Tensor:
    wide = x.float()
    return wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)


def _after_add(norm: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total), total

    return add_and_norm


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or it would give up on a function that it has seen with many shapes
    return torch.compile(function, dynamic=False)


def copying(moved_bytes: int, device: torch.device) -> Work:
    """Reads half the bytes and writes the other half."""
    buffers = [random(device, moved_bytes // 4) for _ in range(4)]
    return lambda call: buffers[call % 2].copy_(buffers[2 + call % 2])


def rotating(function: Callable[..., Any], input_sets: list[list[Any]]) -> Work:
    return lambda call: function(*input_sets[call % len(input_sets)])


def _norm_functions(norm: str, weight: Tensor, bias: Tensor) -> dict[str, Callable[..., Any]]:
    adds, layer, shape = norm.startswith("add"), norm.endswith("LayerNorm"), weight.shape
    unfused: dict[str, Callable[..., Any]] = {
        STOCK: lambda x: weight * unit_rows(x).to(x.dtype),
        TORCH_RMS: lambda x: F.rms_norm(x, shape, weight, EPS),
    }
    ours: Callable[..., Any] = partial(ops.add_rms_norm if adds else ops.rms_norm, weight=weight, eps=EPS)
    if layer:
        unfused = {STOCK: lambda x: F.layer_norm(x, shape, weight, bias, EPS)}
        ours = partial(ops.add_layer_norm if adds else ops.layer_norm, weight=weight, bias=bias, eps=EPS)
    functions = {name: _after_add(function) if adds else function for name, function in unfused.items()}
    functions |= {OURS: ours, COMPILED: compiled(functions[STOCK])}
    if peers.has_liger(weight.device):
        liger = peers.liger_norm(weight, bias if layer else None, EPS, adds=adds)
        functions[LIGER] = _after_add(liger) if adds and layer else liger
    return functions


def _kernel_case(
    norm: str, rows: int, width: int, device: torch.device, clock: Clock, neighbour: str | None = None
) -> Case:
    input_sets = [[random(device, rows, width) for _ in range(2 if norm.startswith("add") else 1)] for _ in range(2)]
    functions = _norm_functions(norm, random(device, width), random(device, width))
    contenders = {name: rotating(function, input_sets) for name, function in functions.items()}
    contenders["copy"] = copying(2 * sum(tensor.nbytes for tensor in input_sets[0]), device)
    if neighbour is not None:
        other, matrix = random(device, rows, width), random(device, width, width)
        before = other.neg_ if neighbour == "a negation" else partial(torch.mm, other, matrix)
        contenders = {
            name: partial(lambda work, call: (before(), work(call))[1], work) for name, work in contenders.items()
        }
    return Case(contenders, clock)


def kernel_cases(device: torch.device) -> Cases:
    if device.type != "cuda":
        yield from _cpu_cases(device)
        return
    for norm in NORMS:
        for width in WIDTHS:
            rows = -(-LARGE // width)
            yield f"{norm}, {rows} x {width}", partial(_kernel_case, norm, rows, width, device, gpu_clock())
    for rows in (1, 32):
        for norm in NORMS:
            yield f"in a graph: {norm}, {rows} x 4096", partial(_kernel_case, norm, rows, 4096, device, graph_clock())
        # Our kernels overlap their launches best with one another. In a model, another kernel comes first.
        for neighbour in ("a negation", "a matrix product"):
            case = partial(_kernel_case, "RMSNorm", rows, 4096, device, graph_clock(), neighbour)
            yield f"in a graph: {neighbour}, then RMSNorm, {rows} x 4096", case


class _PostNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(x + residual)


def _module_case(norm: str, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Case:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    stock: Any = (LlamaRMSNorm(width, EPS) if norm == "RMSNorm" else _PostNorm(width)).to(device, dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    modules: dict[str, Any] = {
        STOCK: stock,
        OURS: patch_model(peers.sharing_weights(stock)),
        COMPILED: compiled(peers.sharing_weights(stock)),
    }
    if norm == "RMSNorm":
        modules["nn.RMSNorm"] = peers.torch_rms_norm(stock.weight, EPS)
        if peers.has_liger(device):
            modules[LIGER] = peers.liger_norm(stock.weight, None, EPS)
    inputs = [random(device, rows, width, dtype=dtype) for _ in range(1 if norm == "RMSNorm" else 2)]
    contenders = {name: partial(lambda module, call: module(*inputs), module) for name, module in modules.items()}
    return Case(dict(contenders), wall_clock(500 if rows == 1 else 50), rounds=21)


def _cpu_cases(device: torch.device) -> Cases:
    for norm in ("RMSNorm", "add + LayerNorm"):
        for rows in (1, 512):
            for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
                yield f"{norm}, {rows} x 576, {name}", partial(_module_case, norm, rows, 576, dtype, device)


def host_cases(device: torch.device) -> Cases:
    for norm in ("RMSNorm", "add + LayerNorm"):
        yield f"{norm} module, 1 x 4096", partial(_module_case, norm, 1, 4096, torch.bfloat16, device)


def large_size(device: torch.device) -> tuple[int, int, Clock]:
    return (16384, 4096, gpu_clock()) if device.type == "cuda" else (2048, 1024, wall_clock(4))


def _backward_case(weight_learns: bool, device: torch.device) -> Case:
    rows, width, clock = large_size(device)
    weight = nn.Parameter(random(device, width), weight_learns)

    def both_ways(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(function(x), [x, weight] if weight_learns else [x], grad)

    input_sets = [[random(device, rows, width).requires_grad_(), random(device, rows, width)] for _ in range(2)]
    contenders = {}
    for name, function in _norm_functions("RMSNorm", weight, weight).items():
        own_sets = [[x, grad.clone()] for x, grad in input_sets]  # Liger overwrites the gradient that it is given
        contenders[name] = rotating(partial(both_ways, function), own_sets)
    return Case({**contenders, "copy": copying(5 * rows * width * 2, device)}, clock)


def backward_cases(device: torch.device) -> Cases:
    for label, learns in (("", True), (", frozen weight", False)):
        yield (
            "RMSNorm forward + backward, {} x {}".format(*large_size(device)) + label,
            partial(_backward_case, learns, device),
        )
