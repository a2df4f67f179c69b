"""Gradients, found by tracing autograd itself. What it computes is computed again, from fewer saved tensors."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import _compat
from ..errors import Declined
from .aten_calls import AtenTensor, calls_between
from .decomposition import Decomposition
from .operations import FUNCTIONS, aten
from .probes import Layout, is_dense, seeded
from .schedule import Work
from .spellings import STATISTIC_CALLS

Edge = tuple[Any, int]  # one of autograd's nodes, and which of its incoming gradients


class Backward(NamedTuple):
    work: Work  # from what the node saved, and then the incoming gradients
    edges: tuple[int | None, ...]  # for each of the node's edges, which of the work's results goes along it


class GradientNode:
    """One result's place in autograd's graph. Each result has its own, as it can be differentiated by itself.

    An input that the code uses twice gets two gradients, and autograd adds them one by one to any that it already
    has. Adding them up first would round otherwise, so there is an edge for each.
    """

    def __init__(self, forward: Decomposition, result: AtenTensor, copies: bool = True) -> None:
        """Without `copies`, inputs and the result are saved as they are, whether or not stock would save them."""
        self._forward, self.result = forward, result
        self._boundary = {*forward.operands, *forward.results} - {result}
        self.calls = calls_between(self._boundary, [result])
        read = dict.fromkeys(each for call in self.calls for each in call.inputs if each in self._boundary)
        self.inputs = [each for each in read if each.probe.requires_grad]
        self.outputs = [result]

        incoming, arrivals = self._differentiate([contiguous(result)], (), create_graph=False)
        self.edges = [each for each, _ in arrivals]
        gradients = [gradient for _, gradient in arrivals]
        first = len(forward.log.calls)  # later calls are the backward pass's
        backward = [call for call in calls_between(self._boundary, gradients) if call.number >= first]
        if any(call.name == "as_strided" for call in backward):
            raise Declined("gradients are needed, and it writes to a view")
        stock_saves = dict.fromkeys(
            each
            for call in backward
            for each in call.inputs
            if each in read or (each.call and each.call.number < first)
        )
        self._saved_memories = {each.memory for each in stock_saves}
        # What the backward pass starts from, and the tensors that the forward pass saves for that.
        self.restored = list(dict.fromkeys(value for each in stock_saves for value in self._made_from(each)))
        self.saved = [self._safe_to_save(each) if copies else each for each in self.restored]
        self.extras = [each for each in self.saved if each not in self._boundary and each is not result]
        # Saved as outputs, they stay in the graph, which a second derivative goes through.
        self.outputs += [each for each in self.extras if each.probe.requires_grad]
        self.usual = self._backward(incoming, arrivals)  # for a contiguous gradient of the result

    def _made_from(self, value: AtenTensor) -> Iterator[AtenTensor]:
        """What to save so as to have this value again."""
        call = value.call
        if value in self._boundary or call is None:
            yield value
        elif self._is_statistic(value) or self._is_sum(value) or self._depends_on_gaps(value):
            if value.overwritten:
                raise Declined("gradients are needed, and it changes a statistic in place")
            yield value
        else:
            for each in call.inputs:
                yield from self._made_from(each)

    def _is_statistic(self, value: AtenTensor) -> bool:
        """Or what has been made of one in place, as torch's own RMSNorm adds its epsilon."""
        call = value.call
        if call is not None and len(call.inputs) == 1 and call.inputs[0].overwritten:
            return call.operator._schema.is_mutable and self._is_statistic(call.inputs[0])
        return call is not None and call.name in STATISTIC_CALLS and value.probe.numel() < call.inputs[0].probe.numel()

    def _is_sum(self, value: AtenTensor) -> bool:
        """A residual sum is half the size of its parts."""
        assert value.call is not None
        if value.call.name != "add" or value is self.result:
            return False
        parts = [each for each in value.call.inputs if each.probe.shape == value.probe.shape]
        return len(parts) == 2 and any(each in self._boundary and not self._stock_saves(each) for each in parts)

    def _depends_on_gaps(self, value: AtenTensor) -> bool:
        """The CPU's `exp` rounds otherwise where a loop ends, which in a saved copy without gaps is elsewhere."""
        assert value.call is not None
        if not value.probe.is_cpu or all(each.operator is not value.call.operator for each in FUNCTIONS.values()):
            return False
        given = {each.memory for each in self._boundary if not is_dense(each.probe) and not self._stock_saves(each)}
        return any(each.memory in given for each in value.call.inputs)

    def _stock_saves(self, value: AtenTensor) -> bool:
        return value.memory in self._saved_memories

    def _safe_to_save(self, value: AtenTensor) -> AtenTensor:
        """Where stock saves only what it has made of a tensor, the caller may change that tensor afterwards."""
        if value not in self._boundary and value is not self.result:
            return value
        # An activation that reads its input several times saves an alias, so that the input itself can be freed, and
        # be found private. A norm's input lives on anyway.
        is_elementwise = not any(call.name in STATISTIC_CALLS for call in self.calls)
        if self._stock_saves(value) and not (is_elementwise and self.edges.count(value) > 1):
            return value
        with torch.enable_grad(), self._forward.log as log:
            return log.value(aten.alias(value.probe) if self._stock_saves(value) else value.probe.clone())

    def backward(
        self, layouts: Sequence[Layout | None], private: Collection[AtenTensor], create_graph: bool
    ) -> Backward:
        """For gradients of the outputs that are laid out so, or absent. Call it under `isolated`.

        A `private` input has no gradient from elsewhere yet, so its own may be added up.
        """
        incoming, arrivals = self._differentiate(layouts, private, create_graph)
        if any(sum(each is value for each, _ in arrivals) > self.edges.count(value) for value in self.inputs):
            incoming, arrivals = self._differentiate(layouts, self.inputs, create_graph)  # in a second derivative
        return self._backward(incoming, arrivals)

    def _backward(self, incoming: list[AtenTensor], arrivals: list[tuple[AtenTensor, AtenTensor]]) -> Backward:
        results = tuple(dict.fromkeys(gradient for _, gradient in arrivals))
        edges: list[int | None] = []
        for value in self.edges:
            arrival = next((each for each in arrivals if each[0] is value), None)
            edges.append(None if arrival is None else results.index(arrivals.pop(arrivals.index(arrival))[1]))
        return Backward(
            Work((*self.restored, *incoming), results, self._forward.scale, has_original=False), tuple(edges)
        )

    def _differentiate(
        self, layouts: Sequence[Layout | None], private: Collection[AtenTensor], create_graph: bool
    ) -> tuple[list[AtenTensor], list[tuple[AtenTensor, AtenTensor]]]:
        """The incoming gradients, and each gradient with the input that it goes to, in the order of their arrival."""
        log, seeds = self._forward.log.for_backward(), dict[Edge, Tensor]()
        for value, layout in zip(self.outputs, layouts, strict=True):
            if layout is not None:
                seeds[_edge(value)] = seeded(layout, value.probe.dtype, value.probe.device, 100 + len(seeds))
        incoming, inputs = [*map(log.given, seeds.values())], {_edge(value): value for value in self.inputs}
        arrivals: list[tuple[AtenTensor, AtenTensor]] = []
        sums: dict[AtenTensor, Tensor] = {}

        def differentiate() -> None:
            with _compat.DisableAutocast(), torch.set_grad_enabled(create_graph), log:
                for edge, gradient in _backpropagate(seeds, inputs):
                    if (value := inputs[edge]) in private:
                        sums[value] = sums[value] + gradient if value in sums else gradient
                    else:
                        arrivals.append((value, log.value(gradient)))

        _with_all_gradients_wanted(differentiate)
        return incoming, [(value, log.value(total)) for value, total in sums.items()] + arrivals


def _with_all_gradients_wanted(work: Callable[[], None]) -> None:
    """Inside the caller's `autograd.grad`, a node leaves out the gradients which that pass does not need: all of ours.

    So there the work runs in a hook of a plain backward pass of its own.
    """
    if _compat.current_graph_task_id() < 0:
        work()
        return
    leaf = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
    leaf.register_hook(lambda gradient: work())
    leaf.backward()


def _edge(value: AtenTensor) -> Edge:
    return get_gradient_edge(value.probe)[:2]


def _backpropagate(seeds: Mapping[Edge, Tensor], ends: Collection[Edge]) -> Iterator[tuple[Edge, Tensor]]:
    """Calls autograd's nodes as its engine would, and yields each gradient that reaches one of the ends.

    The engine itself would start a thread for each GPU, and a process that is forked after that cannot use autograd.
    """
    waiting = dict(seeds)
    while waiting:
        node = max((node for node, _ in waiting), key=lambda node: node._sequence_nr())  # the latest goes first
        made = node(*[waiting.pop((node, place), None) for place in range(len(node._input_metadata))])
        outgoing = zip(node.next_functions, made if isinstance(made, tuple) else (made,), strict=True)
        for edge, gradient in [(edge, _fitted(each, edge)) for edge, each in outgoing if edge[0] and each is not None]:
            if edge in ends:
                yield edge, gradient
            else:
                waiting[edge] = waiting[edge] + gradient if edge in waiting else gradient


def _fitted(gradient: Tensor, edge: Edge) -> Tensor:
    """Undoes broadcasting, and then type promotion."""
    node, place = edge
    wanted = node._input_metadata[place]
    return gradient.sum_to_size(wanted.shape).to(wanted.dtype)


def contiguous(value: AtenTensor) -> Layout:
    shape = tuple(value.probe.shape)
    return Layout(shape, tuple(torch.Size(shape[dim + 1 :]).numel() for dim in range(len(shape))))


def nodes_of(forward: Decomposition, copies: bool = True) -> list[GradientNode]:
    """For the results that need gradients, each after those that it reads. Call it under `isolated`."""
    if any(call.detaches for call in forward.calls):
        raise Declined("gradients are needed, and it detaches a tensor")
    learning = [each for each in forward.results if each.probe.requires_grad and each.call is not None]
    nodes = [
        GradientNode(forward, each, copies)
        for each in sorted(learning, key=lambda each: each.call.number if each.call else 0)
    ]
    shared = [
        value
        for node in nodes
        for value in {each for call in node.calls for each in call.inputs if each.probe.requires_grad}
    ]
    if len({*shared}) < len(shared):
        raise Declined("gradients are needed for a tensor that goes into two of its results")
    return nodes
