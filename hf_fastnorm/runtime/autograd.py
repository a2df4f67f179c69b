"""Ties results that kernels have written into autograd's graph, and runs their backward passes."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import get_sequence_nr
from ..errors import Declined, NotNow, declining
from ..isolation import isolated
from ..modes import never_compiled, without_modes
from ..program.aten_calls import AtenTensor
from ..program.gradients import Backward, GradientNode, contiguous
from ..program.probes import Layout, Scale
from .inline_cache import Operands
from .operands import interception, is_aligned, matcher, modes, signature
from .planner import Options, Placement, Planner

MAX_PLANS = 16  # for one node at one shape: the layouts of its gradients
BY_TORCH = "plain PyTorch backward: "


class BackwardPasses:
    """A node, with the backward passes that have been traced for it."""

    def __init__(self, node: GradientNode) -> None:
        self.node = node
        self.usual = node.usual, Planner(node.usual.work)
        usual_layouts = (contiguous(node.result), *[None] * (len(node.outputs) - 1))
        self._known = {(usual_layouts, frozenset[AtenTensor](), False): self.usual}
        # As a sum does: each edge gets the very gradient that came in.
        self.passes_on = len(node.outputs) == 1 and node.usual.work.results == node.usual.work.given[-1:]
        # These get several gradients each. One that is saved lives on, so it is never known to be private.
        self.may_be_private = [each for each in node.inputs if node.edges.count(each) > 1 and each not in node.saved]

    def backward(
        self, layouts: tuple[Layout | None, ...], private: frozenset[AtenTensor], create_graph: bool
    ) -> tuple[Backward, Planner]:
        key = layouts, private, create_graph
        if key not in self._known:
            with without_modes(), isolated(self.node.result.probe.device), declining("autograd could not be traced"):
                backward = self.node.backward(layouts, private, create_graph)
            self._known[key] = backward, Planner(backward.work)
        return self._known[key]


class _BackwardPlan(NamedTuple):
    label: str | None  # None if nothing is computed
    run: Callable[[Operands], Any]
    edges: tuple[int | None, ...]


class Rerun(NamedTuple):
    """How to have a node's result again, if it has saved all the operands (runtime/recompute.py)."""

    run: Callable[[Operands], Any]
    places: list[int]  # of the operands, among the saved tensors


class Attacher:
    """For one plan. Its `run` gives `written`: the function's results, and then what else the nodes save."""

    def __init__(
        self,
        nodes: Sequence[BackwardPasses],
        known: Sequence[AtenTensor],
        result_count: int | None,
        scale: Scale,
        options: Options,
        run: Callable[[Operands], Any],
    ) -> None:
        """`known` are the operands, then the written values. Without a `result_count` there is one, not in a tuple."""
        self._nodes = [_PlannedNode(each, known, scale, options) for each in nodes]
        self._result_count = result_count
        if result_count is None:
            (node,), operands = self._nodes, range(known.index(nodes[0].node.result))
            if all(index in node.saved for index in operands):
                node.rerun = Rerun(run, [node.saved.index(index) for index in operands])

    @never_compiled
    def __call__(self, operands: Operands, written: Operands, calls: Counter[str]) -> Any:
        tensors, ends = [*operands, *written], list[int]()
        for node in self._nodes:
            lives = [_Life(tensors[index], operands, ends) for index in node.may_be_private]
            outputs = _apply((node, tensors, lives, calls), *[tensors[index] for index in node.edges])
            tensors[node.outputs[0]] = outputs[0]
        ends.append(get_sequence_nr())
        first = len(operands)
        return tensors[first] if self._result_count is None else tuple(tensors[first : first + self._result_count])


class _Life:
    """Finds out whether an input is private: gone before anything else was computed that needs gradients.

    Nothing later can then have used it, so no gradient reaches it ahead of ours.
    """

    def __init__(self, tensor: Tensor, operands: Operands, ends: list[int]) -> None:
        self._ends, self._deaths = ends, list[int]()
        # A leaf is somebody's to keep, and `torch.utils.swap_tensors` refuses a weight that has a weak reference.
        if not tensor.is_leaf and sum(each is tensor for each in operands) == 1:
            # Its callback notes the sequence number without running any Python, where a signal's error would be lost.
            self._reference = weakref.ref(tensor, partial(next, map(self._deaths.append, iter(get_sequence_nr, None))))

    @property
    def was_private(self) -> bool:
        return self._deaths == self._ends


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: tuple[_PlannedNode, list[Tensor], list[_Life], Counter[str]], *edges: Tensor
    ) -> Operands:
        ctx.node, tensors, ctx.lives, ctx.calls = call
        ctx.set_materialize_grads(False)
        # Autograd forbids changing an output in place if it is a view.
        for index in ctx.node.outputs:
            tensors[index] = tensors[index] if tensors[index]._base is None else tensors[index].detach()
        ctx.save_for_backward(*[tensors[index] for index in ctx.node.saved])
        return tuple([tensors[index] for index in ctx.node.outputs])

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        private = tuple([life.was_private for life in ctx.lives])
        return None, *ctx.node.backward(ctx.saved_tensors, grads, private, ctx.calls)


# Without what `_Function.apply` does first for torch.func, under which no kernel runs.
_apply = super(torch.autograd.Function, _Function).apply


class _PlannedNode:
    rerun: Rerun | None = None

    def __init__(self, passes: BackwardPasses, known: Sequence[AtenTensor], scale: Scale, options: Options) -> None:
        node = passes.node
        self.edges, self.outputs, self.saved, self.may_be_private = (
            [known.index(value) for value in values]
            for values in (node.edges, node.outputs, node.saved, passes.may_be_private)
        )
        self._passes, self._scale, self._options = passes, scale, options
        self._plans: dict[Hashable, _BackwardPlan] = {}
        self._first: tuple[Hashable, Callable[..., bool], _BackwardPlan] | None = None  # found faster than by its key

    def backward(
        self, saved: Operands, grads: tuple[Tensor | None, ...], private: tuple[bool, ...], calls: Counter[str]
    ) -> list[Tensor | None]:
        if self._passes.passes_on:
            return [grads[0]] * len(self.edges)
        tensors = saved + tuple([grad for grad in grads if grad is not None])
        if len(tensors) == len(saved):
            return [None] * len(self.edges)
        situation, first = (modes(), private, *[grad is None for grad in grads]), self._first
        if first and first[0] == situation and first[1](*tensors) and all(map(is_aligned, tensors)):
            plan = first[2]
        elif reason := interception(tensors):
            plan = self._plan(tensors, grads, private, reason)
        else:
            key = (situation, *map(signature, tensors))
            plan = self._plans.get(key) or self._plan(tensors, grads, private, None, key)
            if first is None and key in self._plans and all(map(is_aligned, tensors)):
                self._first = situation, matcher(tensors), plan
        results = plan.run(tensors)
        if plan.label is not None:
            calls[plan.label] += 1
        return [None if index is None else results[index] for index in plan.edges]

    def _is_as_probed(self, tensor: Tensor, value: AtenTensor) -> bool:
        return tensor.dtype == value.probe.dtype and tensor.shape == self._scale.grow_all(value.probe.shape)

    def _plan(
        self,
        tensors: Operands,
        grads: tuple[Tensor | None, ...],
        private: tuple[bool, ...],
        reason: str | None,
        key: Hashable = None,
    ) -> _BackwardPlan:
        """With a `reason`, torch runs it. With a `key`, it is kept."""
        passes, placement = self._passes, Placement(tensors, self._scale)
        layouts = tuple(
            None if grad is None else contiguous(value) if reason else Layout(*self._scale.shrink(grad)[:3])
            for value, grad in zip(passes.node.outputs, grads, strict=True)
        )
        if create_graph := torch.is_grad_enabled():
            reason = "a second derivative may be taken"
        elif any(layout is not None and layout.overlaps for layout in layouts):
            reason = "the gradient overlaps itself"
        elif not all(map(self._is_as_probed, tensors, passes.node.restored)):
            reason = "a saved tensor has come back with another dtype or shape"
        (backward, planner), runner = passes.usual, None
        try:
            merged = frozenset(value for value, merges in zip(passes.may_be_private, private, strict=True) if merges)
            backward, planner = passes.backward(layouts, merged, create_graph)
            runner = None if reason else planner.runner(placement, self._options)
        except Declined as refusal:
            reason, key = str(refusal), None if isinstance(refusal, NotNow) else key
        runner = runner or planner.runner_by_torch(placement)

        label = f"{runner.backend}{' summing' * runner.sums_columns} backward" if runner.backend else None
        computes = any(value not in backward.work.given for value in backward.work.results)
        plan = _BackwardPlan(BY_TORCH + reason if reason and computes else label, runner.run, backward.edges)
        if key is not None:
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return plan


class Substitute(torch.autograd.Function):
    """Gives `values`, in the place that `original` has in autograd's graph."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
