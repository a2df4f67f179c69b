"""The operator that takes a norm's place. It is leaner than hf_fastnorm::norm, as the graph is differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V

from .._compat import len_torch_dispatch_stack, len_torch_function_stack
from ..direct.operators import at_least_two, shaped_like
from ..direct.request import TARGETS, Request, evaluate, present
from ..direct.site import DirectSite, site

# Under dynamic shapes an epsilon may be an input of the graph, in a CPU tensor.
_library = torch.library.Library("hf_fastnorm", "FRAGMENT")
_library.define(
    "graph_rms_norm(Tensor x, Tensor? residual, Tensor? weight, "
    "str recipe, float eps, Tensor? eps_input, bool keeps_sum) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
RMS_NORM = torch.ops.hf_fastnorm.graph_rms_norm.default


@lru_cache(maxsize=1024)
def _site(recipe: str, eps: float, has_residual: bool, has_weight: bool, keeps_sum: bool) -> DirectSite:
    names = ("x",) + ("residual",) * has_residual + ("weight",) * has_weight
    return site(Request(recipe, eps), names, TARGETS[: 1 + keeps_sum])


def _norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    recipe: str,
    eps: float,
    eps_input: Tensor | None,
    keeps_sum: bool,
) -> Sequence[Tensor]:
    eps = eps if eps_input is None else eps_input.item()
    rows = (x,) if residual is None else (x, residual)
    found = _site(recipe, eps, residual is not None, weight is not None, keeps_sum)
    return found.allocating(rows if weight is None else (*rows, weight))


def _run(*arguments: Any) -> list[Tensor]:
    with torch.no_grad():
        return at_least_two(_norm(*arguments))


def _past_the_dispatcher(*arguments: Any) -> Sequence[Tensor]:
    """What Inductor's Python code calls. On a small input the dispatcher takes several times as long as the kernel."""
    watched = len_torch_dispatch_stack() or len_torch_function_stack() or torch.is_grad_enabled()
    return RMS_NORM(*arguments) if watched else _norm(*arguments)


def _write_call(node: Any, write_line: Callable[[Any], None]) -> None:
    node.python_kernel_name = "torch.ops.hf_fastnorm.graph_rms_norm.past_the_dispatcher"
    write_line(ExternKernelAllocLine(V.graph.wrapper_code, node))


def _fake(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    recipe: str,
    eps: float,
    eps_input: Tensor | None,
    keeps_sum: bool,
) -> list[Tensor]:
    names, tensors = present({"x": x, "residual": residual, "weight": weight})
    output, *others = evaluate(Request(recipe, eps), names, TARGETS[: 1 + keeps_sum], *tensors)
    # On fake tensors F.rms_norm keeps a channels-last layout, which its CUDA kernel does not.
    return shaped_like([output.contiguous() if recipe == "torch_rms" else output, *others])


_library.impl("graph_rms_norm", _run, "CompositeExplicitAutograd")
torch.library.register_fake(RMS_NORM, _fake, lib=_library)

# There, the generated code needs no import to find it.
vars(torch.ops.hf_fastnorm.graph_rms_norm)["past_the_dispatcher"] = _past_the_dispatcher
with suppress(ImportError):  # an older Inductor calls the operator
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{RMS_NORM}"] = CustomCodegen(python=_write_call)
