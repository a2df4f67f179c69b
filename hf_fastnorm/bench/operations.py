"""Cases that time one operation: the kernels, the host's cost of a call, the serving forms and the backward pass."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops, reference, serving
from ..patching.model import patch_model
from ..recipe import NAMED_RECIPES
from . import peers
from .peers import COMPILED, LIGER, TORCH_RMS
from .timing import OURS, STOCK, Case, Clock, Work, gpu_clock, graph_clock, wall_clock

Cases = Iterator[tuple[str, Callable[[], Case | dict[str, Any]]]]  # each is built when its turn comes, or measures itself

WIDTHS = (64, 128, 384, 768, 1152, 2048, 4096, 7168, 8192, 16384)
NORMS = ("RMSNorm", "add + RMSNorm", "LayerNorm", "add + LayerNorm")
LARGE = 2**26  # values: 128 MiB in bfloat16, several times the GPU's cache
EPS = 1e-6


def _random(device: torch.device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def _stock_rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def _after_add(norm: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    def add_and_norm(x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return norm(total), total

    return add_and_norm


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or it would give up on a function that it has seen with many shapes
    return torch.compile(function, dynamic=False)


def _copy(moved_bytes: int, device: torch.device) -> Work:
    """Reads half the bytes and writes the other half."""
    buffers = [_random(device, moved_bytes // 4) for _ in range(4)]
    return lambda call: buffers[call % 2].copy_(buffers[2 + call % 2])


def _rotating(function: Callable[..., Any], input_sets: list[list[Tensor]]) -> Work:
    return lambda call: function(*input_sets[call % len(input_sets)])


def _norm_functions(norm: str, weight: Tensor, bias: Tensor) -> dict[str, Callable[..., Any]]:
    adds, layer, shape = norm.startswith("add"), norm.endswith("LayerNorm"), weight.shape
    unfused: dict[str, Callable[..., Any]] = {STOCK: lambda x: _stock_rms_norm(x, weight), TORCH_RMS: lambda x: F.rms_norm(x, shape, weight, EPS)}
    ours: Callable[..., Any] = partial(ops.add_rms_norm if adds else ops.rms_norm, weight=weight, eps=EPS)
    if layer:
        unfused = {STOCK: lambda x: F.layer_norm(x, shape, weight, bias, EPS)}
        ours = partial(ops.add_layer_norm if adds else ops.layer_norm, weight=weight, bias=bias, eps=EPS)
    functions = {name: _after_add(function) if adds else function for name, function in unfused.items()}
    functions |= {OURS: ours, COMPILED: _compiled(functions[STOCK])}
    if peers.has_liger(weight.device):
        liger = peers.liger_norm(weight, bias if layer else None, EPS, adds=adds)
        functions[LIGER] = _after_add(liger) if adds and layer else liger
    return functions


def _kernel_case(norm: str, rows: int, width: int, device: torch.device, clock: Clock, neighbour: bool = False) -> Case:
    input_sets = [[_random(device, rows, width) for _ in range(2 if norm.startswith("add") else 1)] for _ in range(2)]
    functions = _norm_functions(norm, _random(device, width), _random(device, width))
    contenders = {name: _rotating(function, input_sets) for name, function in functions.items()}
    contenders["copy"] = _copy(2 * sum(tensor.nbytes for tensor in input_sets[0]), device)
    if neighbour:
        other = _random(device, rows, width)
        contenders = {name: partial(lambda work, call: (other.neg_(), work(call))[1], work) for name, work in contenders.items()}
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
        yield f"in a graph: a negation, then RMSNorm, {rows} x 4096", partial(_kernel_case, NORMS[0], rows, 4096, device, graph_clock(), True)


class _PostNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.norm(x + residual)


def _module_case(norm: str, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Case:
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    stock = (LlamaRMSNorm(width, EPS) if norm == "RMSNorm" else _PostNorm(width)).to(device, dtype)
    for parameter in stock.parameters():
        nn.init.normal_(parameter)
    modules: dict[str, Any] = {STOCK: stock, OURS: patch_model(peers.sharing_weights(stock)), COMPILED: _compiled(peers.sharing_weights(stock))}
    if norm == "RMSNorm":
        modules["nn.RMSNorm"] = peers.torch_rms_norm(stock.weight, EPS)
        if peers.has_liger(device):
            modules[LIGER] = peers.liger_norm(stock.weight, None, EPS)
    inputs = [_random(device, rows, width, dtype=dtype) for _ in range(1 if norm == "RMSNorm" else 2)]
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


def _large(device: torch.device) -> tuple[int, int, Clock]:
    return (16384, 4096, gpu_clock()) if device.type == "cuda" else (2048, 1024, wall_clock(4))


def _holding(module: nn.Module, weight: Tensor) -> nn.Module:
    module.weight = nn.Parameter(weight, requires_grad=False)
    return module


# Each form: its recipe and scale, its operands, the bytes that it must move for each value, and the call.
_SERVING_FORMS: dict[str, tuple[str, float, str, int, Callable[[Any], Any]]] = {
    "RMSNorm": ("llama", 1, "x weight", 4, lambda t: _holding(serving.RMSNorm(t.width), t.weight)),
    "RMSNorm with a residual": ("scaled_input", 0.5, "x residual weight", 8, lambda t: partial(_holding(serving.RMSNorm(t.width), t.weight), scale=0.5)),
    "GemmaRMSNorm with a residual": ("gemma", 1, "x residual weight", 8, lambda t: _holding(serving.GemmaRMSNorm(t.width), t.weight)),
    "rms_norm": ("fp32", 1, "x weight", 4, lambda t: lambda x: serving.rms_norm(x, t.weight, EPS)),
    "residual_rms_norm": ("scaled_residual", 0.5, "x residual weight bias", 8, lambda t: lambda x, r: serving.residual_rms_norm(x, t.weight, EPS, 0.5, r, t.bias)),
    "RMSNormQuant": ("int8", 1, "x weight", 3, lambda t: _holding(serving.RMSNormQuant(t.width), t.weight)),
    "AddResidualRMSNormQuant": ("int8", 1, "x residual weight", 7, lambda t: _holding(serving.AddResidualRMSNormQuant(t.width), t.weight)),
    "DequantAddResidualRMSNormQuant": ("dequantise_int8", 2**-7, "x residual weight row_scale", 9, lambda t: partial(_holding(serving.DequantAddResidualRMSNormQuant(t.width, 2**-7), t.weight), scale=t.row_scale)),
    "DequantAddResidual": ("dequantise_add", 2**-7, "x residual row_scale", 8, lambda t: partial(serving.DequantAddResidual(2**-7), scale=t.row_scale)),
    "AddResidual": ("add", 1, "x residual", 6, lambda t: serving.AddResidual()),
    "rms_norm_quant, int8": ("int8_finding_scale", 1, "x weight", 3, lambda t: partial(ops.rms_norm_quant, weight=t.weight)),
    "rms_norm_quant, fp8": ("float8_finding_scale", 1, "x weight", 3, lambda t: partial(ops.rms_norm_quant, weight=t.weight, dtype=torch.float8_e4m3fn)),
    "rms_norm_quant, given scale": ("int8", 1, "x weight row_scale", 3, lambda t: partial(ops.rms_norm_quant, weight=t.weight, scale=t.row_scale)),
    "add_rms_norm_quant, int8": ("int8_finding_scale", 1, "x residual weight", 7, lambda t: partial(ops.add_rms_norm_quant, weight=t.weight)),
}  # fmt: skip


def _serving_case(form: str, device: torch.device) -> Case:
    """Stock is the form's definition in plain PyTorch. It runs first, on inputs that nothing has overwritten yet."""
    (rows, width, clock), (recipe, scale, names, bytes_per_value, build) = _large(device), _SERVING_FORMS[form]
    fixed = {"weight": _random(device, width), "bias": _random(device, width), "row_scale": torch.rand(rows, 1, device=device) + 0.5}
    input_sets = [[_random(device, rows, width) for name in ("x", "residual") if name in names.split()] for _ in range(2)]
    if recipe.startswith("dequantise"):
        input_sets = [[(x * 100).int(), residual] for x, residual in input_sets]

    def stock(x: Tensor, residual: Tensor | None = None) -> Tensor:
        given = {name: tensor for name, tensor in fixed.items() if name in names.split()}
        return reference.evaluate(NAMED_RECIPES[recipe], EPS, scale, x=x, residual=residual, **given)["output"]

    function = build(types.SimpleNamespace(width=width, **fixed))

    def ours(*inputs: Tensor) -> Tensor:
        results = function(*inputs)
        return results[0] if isinstance(results, tuple) else results

    contenders = {STOCK: _rotating(stock, input_sets), OURS: _rotating(ours, input_sets)}
    return Case({**contenders, "copy": _copy(rows * width * bytes_per_value, device)}, clock)


def serving_cases(device: torch.device) -> Cases:
    for form in _SERVING_FORMS:
        yield "{}, {} x {}".format(form, *_large(device)), partial(_serving_case, form, device)


def _backward_case(weight_learns: bool, device: torch.device) -> Case:
    rows, width, clock = _large(device)
    weight = nn.Parameter(_random(device, width), weight_learns)

    def both_ways(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Any:
        with torch.enable_grad():
            return torch.autograd.grad(function(x), [x, weight] if weight_learns else [x], grad)

    input_sets = [[_random(device, rows, width).requires_grad_(), _random(device, rows, width)] for _ in range(2)]
    contenders = {}
    for name, function in _norm_functions("RMSNorm", weight, weight).items():
        own_sets = [[x, grad.clone()] for x, grad in input_sets]  # Liger overwrites the gradient that it is given
        contenders[name] = _rotating(partial(both_ways, function), own_sets)
    return Case({**contenders, "copy": _copy(5 * rows * width * 2, device)}, clock)


def backward_cases(device: torch.device) -> Cases:
    for label, learns in (("", True), (", frozen weight", False)):
        yield "RMSNorm forward + backward, {} x {}".format(*_large(device)) + label, partial(_backward_case, learns, device)
