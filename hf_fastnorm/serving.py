"""The in-place and int8 forms that serving engines use, with their signatures. docs/serving.md gives each formula."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .direct import Request, checks, compute, write
from .program.program import FLOAT_DTYPES

__all__ = [
    "AddResidual",
    "AddResidualRMSNormQuant",
    "DequantAddResidual",
    "DequantAddResidualRMSNormQuant",
    "GemmaRMSNorm",
    "RMSNorm",
    "RMSNormQuant",
    "residual_rms_norm",
    "rms_norm",
]


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-5, output: Tensor | None = None) -> Tensor:
    """RMSNorm rounded once, after the weight. Into `output` if that is given."""
    return residual_rms_norm(input, weight, eps, output=output)[0]


def residual_rms_norm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-5,
    residual_alpha: float = 1.0,
    residual: Tensor | None = None,
    residual_bias: Tensor | None = None,
    output: Tensor | None = None,
    residual_output: Tensor | None = None,
    is_post: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """RMSNorm of `input + residual_bias + residual * residual_alpha`: `(output, residual_output)`.

    With a residual, `output` defaults to `input` and `residual_output` to `residual`.
    """
    if residual is None:
        request = Request("fp32", eps, same_dtype=True)
        if output is None:
            return compute(request, ("output",), x=input, weight=weight, bias=residual_bias)[0], residual_output
        write(request, x=input, weight=weight, bias=residual_bias, output=output)
        return output, residual_output

    output = input if output is None else output
    residual_output = residual if residual_output is None else residual_output
    recipe = "scaled_residual_post" if is_post else "scaled_residual"
    request = Request(recipe, eps, checks.number("residual_alpha", residual_alpha), same_dtype=True)
    write(request, x=input, residual=residual, weight=weight, bias=residual_bias, output=output, sum=residual_output)
    return output, residual_output


class _Norm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__()
        if not isinstance(hidden_size, int) or hidden_size < 1:
            raise ValueError(f"hidden_size must be a positive integer, not {hidden_size!r}")
        checks.require_eps(eps)
        self.hidden_size, self.variance_epsilon = hidden_size, eps
        self.weight = nn.Parameter(torch.ones(hidden_size), requires_grad=False)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


class RMSNorm(_Norm):
    """Llama's RMSNorm. `var_hidden_size=k` takes the mean square of the first k channels only.

    `dtype` is the weight's. Without `has_weight` nothing multiplies the result, and the state dict is empty.
    """

    has_weight = True  # for pickles that are older than the argument

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        var_hidden_size: int | None = None,
        has_weight: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps)
        if not isinstance(has_weight, bool):
            raise TypeError(f"has_weight must be True or False, not {has_weight!r}")
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {dtype!r}")
        ones = torch.ones(hidden_size, dtype=dtype)
        del self.weight
        if has_weight:
            self.weight = nn.Parameter(ones, requires_grad=False)
        else:  # as in vLLM, where code hands it to other kernels
            self.register_buffer("weight", ones, persistent=False)
        if var_hidden_size is not None and not (
            isinstance(var_hidden_size, int) and 1 <= var_hidden_size <= hidden_size
        ):
            raise ValueError(f"var_hidden_size must be an integer from 1 to {hidden_size}, not {var_hidden_size!r}")
        self.has_weight = has_weight
        self.var_hidden_size = None if var_hidden_size == hidden_size else var_hidden_size

    def forward(self, x: Tensor, residual: Tensor | None = None, scale: float = 1.0) -> Tensor | tuple[Tensor, Tensor]:
        """With a residual, in place: `residual` receives `x * scale + residual`, and `x` its norm."""
        weight = self.weight if self.has_weight else None
        if weight is None and isinstance(x, Tensor) and x.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"the input must have the shape (..., {self.hidden_size}), not {tuple(x.shape)}")
        if residual is None:
            request = Request("llama", self.variance_epsilon, 1.0, self.var_hidden_size, same_dtype=True)
            return compute(request, ("output",), x=x, weight=weight)[0]
        request = Request(
            "scaled_input", self.variance_epsilon, checks.number("scale", scale), self.var_hidden_size, same_dtype=True
        )
        write(request, x=x, residual=residual, weight=weight, output=x, sum=residual)
        return x, residual


class GemmaRMSNorm(_Norm):
    """Gemma's RMSNorm, which multiplies by `1 + weight`."""

    def __init__(self, hidden_size: int, eps: float = 1e-6) -> None:
        super().__init__(hidden_size, eps)
        nn.init.zeros_(self.weight)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor | tuple[Tensor, Tensor]:
        """With a residual, in place: `residual` receives `x + residual`, and `x` its norm."""
        request = Request("gemma", self.variance_epsilon, same_dtype=True)
        if residual is None:
            return compute(request, ("output",), x=x, weight=self.weight)[0]
        write(request, x=x, residual=residual, weight=self.weight, output=x, sum=residual)
        return x, residual


class RMSNormQuant(_Norm):
    """RMSNorm to int8. The output's scale is folded into the weight."""

    def forward(self, x: Tensor) -> Tensor:
        request = Request("int8", self.variance_epsilon, same_dtype=True)
        return compute(
            request, ("output",), x=x, weight=self.weight.detach() if self.weight.requires_grad else self.weight
        )[0]


class AddResidualRMSNormQuant(_Norm):
    """Adds x to `residual` in place, and gives the sum's RMSNorm in int8. `scale` is unused."""

    def forward(self, x: Tensor, residual: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        codes = _codes_for(x, residual)
        request = Request("int8", self.variance_epsilon, same_dtype=True)
        write(request, x=x, residual=residual, weight=self.weight, output=codes, sum=residual)
        return codes, residual


class _Dequantising(nn.Module):
    """Keeps the buffer `dequant_scale` on the host and in float32, so no cast rounds it and no call waits for it."""

    dequant_scale: Tensor

    def _set_up(self, dequant_scale: float, use_per_token_dequant: bool) -> None:
        self.register_buffer("dequant_scale", torch.tensor(float(dequant_scale), dtype=torch.float32, device="cpu"))
        self.use_per_token_dequant = use_per_token_dequant

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        kept = self.dequant_scale
        super()._apply(fn, recurse)
        if not kept.is_meta:
            self.dequant_scale = kept
        return self

    def _scales(self, x: Tensor, residual: Tensor, scale: Tensor | None) -> tuple[float, Tensor | None]:
        """A number and a tensor, whose product dequantises each row of x."""
        checks.require_tensors({"x": x, "residual": residual})
        if x.dtype != torch.int32:
            raise TypeError(f"the input must have the dtype int32, not {x.dtype}")
        row_scale = checks.per_row_scale(scale, x) if scale is not None and self.use_per_token_dequant else None
        if torch.compiler.is_compiling():  # reading the value would break the graph
            return 1.0, self.dequant_scale * (x.new_ones(1, dtype=torch.float32) if row_scale is None else row_scale)
        if not self.dequant_scale.is_cpu:  # a loader has put it there
            self.dequant_scale = self.dequant_scale.to("cpu", torch.float32)
        return self.dequant_scale.item(), row_scale


class DequantAddResidualRMSNormQuant(_Norm, _Dequantising):
    """Adds the dequantised int32 x to `residual` in place, and gives the sum's RMSNorm in int8."""

    def __init__(
        self, hidden_size: int, dequant_scale: float = 1.0, use_per_token_dequant: bool = True, eps: float = 1e-6
    ) -> None:
        super().__init__(hidden_size, eps)
        self._set_up(dequant_scale, use_per_token_dequant)

    def forward(self, x: Tensor, residual: Tensor, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        (number, row_scale), codes = self._scales(x, residual, scale), _codes_for(x, residual)
        request = Request("dequantise_int8", self.variance_epsilon, number)
        write(request, x=x, residual=residual, weight=self.weight, row_scale=row_scale, output=codes, sum=residual)
        return codes, residual


class DequantAddResidual(_Dequantising):
    """The dequantised int32 x plus `residual`, as a new tensor."""

    def __init__(self, dequant_scale: float = 1.0, use_per_token_dequant: bool = True) -> None:
        super().__init__()
        self._set_up(dequant_scale, use_per_token_dequant)

    def forward(self, x: Tensor, residual: Tensor, scale: Tensor | None = None) -> Tensor:
        number, row_scale = self._scales(x, residual, scale)
        request = Request("dequantise_add", 0.0, number)
        return compute(request, ("output",), x=x, residual=residual, row_scale=row_scale)[0]


class AddResidual(DequantAddResidual):
    """`x + residual`, for layers that are not quantised. The scales are unused."""

    def forward(self, x: Tensor, residual: Tensor, scale: Tensor | None = None) -> Tensor:
        checks.require_tensors({"residual": residual})
        return compute(Request("add", 0.0, same_dtype=True), ("output",), x=x, residual=residual)[0]


def _codes_for(x: Tensor, residual: Tensor) -> Tensor:
    checks.require_tensors({"x": x, "residual": residual})
    return x.new_empty(x.shape, dtype=torch.int8)
