"""Replaces each written-out RMSNorm in an ATen graph, and the residual add in front of it, by one operator."""

from __future__ import annotations

import operator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.pattern_matcher import Match, PatternMatcherPass, register_graph_pattern
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ..backends import selection
from ..direct.operators import at_least_two
from ..program.operations import aten
from ..program.program import FLOAT_DTYPES
from .graph_operator import RMS_NORM
from .patterns import CAST, Recipes, patterns


def replace_norms(graph: fx.Graph) -> None:
    if graph.find_nodes(op="call_function", target=aten.mean.dim):
        _matcher().apply(graph)


@cache
def _matcher() -> PatternMatcherPass:
    matcher = PatternMatcherPass("hf_fastnorm")
    for pattern, recipes in patterns():
        register = register_graph_pattern(pattern, extra_check=partial(_is_a_norm, recipes), pass_dict=matcher)
        register(partial(_replace, recipes))
    return matcher


def _value(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, fx.Node) else None


def _recipe(recipes: Recipes, match: Match) -> str | None:
    """The name of the recipe that gives what eager would for this match, if there is one."""
    x, weight = _value(match.kwargs["x"]), _value(match.kwargs.get("weight"))
    names = recipes.get((x.dtype, None if weight is None else weight.dtype))
    if names is None:
        return None
    (mean,) = {node for node in match.nodes if node.target is aten.mean.dim}
    # By name, as there can be several objects for one operator.
    if not x.is_cuda or str(mean.meta.get("original_aten")) != "aten._fused_rms_norm.default":
        return names[0]
    # Eager runs this F.rms_norm on a kernel that sums in an order of its own, and rounds once. If the match takes in
    # further steps, a shorter pattern will find the operator alone.
    return "torch_rms" if "fp32" in names else None


def _is_a_norm(recipes: Recipes, match: Match) -> bool:
    x, weight, eps = _value(match.kwargs["x"]), _value(match.kwargs.get("weight")), match.kwargs["eps"]
    if (
        not isinstance(x, Tensor)
        or not x.ndim
        or match.kwargs["dim"] not in (-1, x.ndim - 1)
        or selection.missing_on(x.device)
    ):
        return False
    if "weight" in match.kwargs and not (
        isinstance(weight, Tensor) and weight.device == x.device and _same_shape(weight.shape, x.shape[-1:])
    ):
        return False
    eps_input = _value(eps)
    if not (isinstance(eps, int | float) and eps >= 0) and not (
        isinstance(eps_input, Tensor) and eps_input.ndim == 0 and eps_input.is_cpu
    ):
        return False
    # Casts of the inputs can stay for whoever else wants them. Any other step would have to be computed twice.
    inner = [node for node in match.nodes if node is not match.output_node() and not _casts_an_input(node, match)]
    private = all(user in match.nodes for node in inner for user in node.users)
    return private and not any(node.kwargs for node in match.nodes) and _recipe(recipes, match) is not None


def _casts_an_input(node: fx.Node, match: Match) -> bool:
    return node.target is CAST and node.args[0] in (match.kwargs["x"], match.kwargs.get("weight"))


def _same_shape(a: torch.Size, b: torch.Size) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def _is_residual_add(node: fx.Node) -> bool:
    if node.target is not aten.add.Tensor or node.kwargs:
        return False
    total, addends = _value(node), [_value(argument) for argument in node.args]
    return all(
        isinstance(each, Tensor) and each.dtype in FLOAT_DTYPES and _same_shape(each.shape, total.shape)
        for each in addends
    )


def _replace(recipes: Recipes, match: Match, x: fx.Node, eps: Any, dim: int, weight: fx.Node | None = None) -> None:
    graph, output, recipe = match.graph, match.output_node(), _recipe(recipes, match)
    inner = set(match.nodes)
    shared = [node for node in inner if node is not output and not inner.issuperset(node.users)]
    other_users = [user for user in x.users if user not in inner or user in shared]
    # The fused operator makes the sum, so it must come before the sum's first user, and after all that it reads.
    position = min([output, *other_users])
    needs = [node for node in (weight, eps) if isinstance(node, fx.Node)]
    fuses = _is_residual_add(x) and all(node < position for node in needs)
    replaced = [output, x] if fuses and other_users else [output]

    operands = x.args if fuses else (x, None)
    epsilon = (0.0, eps) if isinstance(eps, fx.Node) else (float(eps), None)
    with graph.inserting_before(position if fuses else output):
        call = graph.call_function(RMS_NORM, (*operands, weight, recipe, *epsilon, len(replaced) == 2))
        call.meta.update(output.meta, val=at_least_two([_value(node) for node in replaced]))
        call.meta.pop("tensor_meta", None)
        for index, node in enumerate(replaced):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta.update(node.meta)
            node.replace_all_uses_with(result, lambda user, node=node: node is output or user in other_users)  # type: ignore[misc]
    for node in sorted(inner | {x} if fuses else inner, reverse=True):
        if not node.users:
            graph.erase_node(node)
