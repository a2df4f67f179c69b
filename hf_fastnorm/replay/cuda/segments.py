"""Plays a segment as a CUDA graph where it can, and otherwise as the list of its operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...backends.cuda import nvrtc
from ...backends.cuda.launch import driver, primary_context
from ...errors import Declined, NotNow, declining
from ..bystanders import thread_at_work
from ..counting import Counters, Increases, count, uncounted
from ..player import Player
from ..recording import is_same
from ..script import Segment, Stretch, Variable
from ..stack import GRAPH_COST, Stack
from . import copies
from .graph import Graph, Play
from .pool import Pool

MOST_STREAMS = 4  # each needs a pool of its own
FEWEST_KERNELS = 2  # a graph costs the host about as much as one operation does
FIRST_WAIT, LONGEST_WAIT = 4, 256  # calls between two tries


def graphed(player: Player, stack: Stack, device: torch.device, counters: Counters) -> list[Segment]:
    return [
        GraphedSegment(segment, stretch, player.script.weights, stack, device, counters)
        if sum(step.computes for step in stretch.segment) >= FEWEST_KERNELS and not nvrtc.missing()
        else segment
        for segment, stretch in zip(player.segments, player.script.stretches, strict=True)
    ]


class GraphedSegment:
    def __init__(
        self,
        listed: Segment,
        stretch: Stretch,
        weights: frozenset[Variable],
        stack: Stack,
        device: torch.device,
        counters: Counters,
    ) -> None:
        self._listed, self._stack, self._device, self._counters = listed, stack, device, counters
        self._launches, self._increases = 0, Increases()  # since they were last counted, and what each one counts
        tensors = [(at, each) for at, each in enumerate(stretch.inputs) if each in stretch.checked]
        self._moving = [at for at, each in tensors if each not in weights]
        self._weights = [at for at, each in tensors if each in weights]
        self._changes_input = any(step.changes_input for step in stretch.segment)
        self.graphs: dict[int, tuple[Graph, Play]] = {}  # by stream
        self._plays: list[Play] = []
        self.objection: str | None = None  # why the latest try gave no graph
        self._wait = self._next_wait = 0

    def __call__(self, *inputs: Any) -> Sequence[Any]:
        for play in self._plays:
            if (outputs := play(*inputs)) is not None:
                self._launches += 1
                return outputs
        if int(driver().cuCtxGetCurrent()[1]) != int(primary_context(self._device.index)):
            return self._from_elsewhere(inputs)
        outputs = self._listed(*inputs)
        if torch.cuda.is_current_stream_capturing():  # the user's own graph takes the operations one by one
            return outputs
        self._wait -= 1
        if self._wait < 0 and self._stack.lock.acquire(blocking=False):
            try:
                self._try_capture(inputs, outputs, torch._C._cuda_getCurrentRawStream(self._device.index))
            finally:
                self._stack.lock.release()
        return outputs

    def settle(self) -> None:
        """Adds the launches so far to the regions' counts."""
        launches, self._launches = self._launches, 0
        count(self._increases, launches)

    __del__ = settle

    def _from_elsewhere(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Another GPU is current, or a green context, which has only a share of this one."""
        if torch.cuda.current_device() == self._device.index:
            return self._listed(*inputs)
        with torch.cuda.device(self._device):
            return self(*inputs)

    def _try_capture(self, inputs: Sequence[Any], expected: Sequence[Any], stream: int) -> None:
        self._wait = self._next_wait = min(max(2 * self._next_wait, FIRST_WAIT), LONGEST_WAIT)
        self._keep({key: each for key, each in self.graphs.items() if each[0].has_weights_of(inputs)})
        if stream in self.graphs:  # an input is aligned otherwise
            return
        self.settle()
        try:
            self._require_capturable(inputs, stream)
            self._stack.pay(GRAPH_COST)
            with declining("the capture failed"), uncounted(self._counters) as increases:
                copies.kernel(self._device)
                pools, key = self._stack.pools, (self._device.index, stream)
                pool = pools.get(key) or pools.setdefault(key, Pool(self._device))
                graph = Graph(self._listed, inputs, self._moving, self._weights, pool)
                play = graph.bind()
                if not is_same([*(play(*inputs) or ())], [*expected]):
                    raise Declined("its graph did not give the bits of its operations")
            self._keep({**self.graphs, stream: (graph, play)})
            self._increases, self.objection, self._wait = increases, None, 0
        except NotNow as reason:
            self.objection, self._next_wait = str(reason), min(self._next_wait, 4 * FIRST_WAIT)
        except (Declined, torch.OutOfMemoryError) as reason:
            self.objection = str(reason) if isinstance(reason, Declined) else "memory ran out during the capture"
            self._wait = 16 * LONGEST_WAIT

    def _keep(self, graphs: dict[int, tuple[Graph, Play]]) -> None:
        self.graphs, self._plays = graphs, [play for _, play in graphs.values()]

    def _require_capturable(self, inputs: Sequence[Any], stream: int) -> None:
        stack, tensors = self._stack, [inputs[at] for at in (*self._moving, *self._weights)]
        if self._changes_input or not self._moving:
            raise Declined("it changes a tensor from before a gap, or takes none")
        if torch.is_autocast_enabled("cuda") and any(
            each.requires_grad and each.dtype == torch.float32 for each in tensors
        ):
            raise Declined("autocast keeps its own copies of the weights")
        if stack.credit < 0:
            raise NotNow("its shapes or its weights' addresses change too often")
        if (self._device.index, stream) not in stack.pools and len(stack.pools) >= MOST_STREAMS:
            raise NotNow("the model runs on too many streams")
        if not stack.always and (name := thread_at_work()) is not None:
            raise NotNow(f"a capture could have disturbed the thread {name!r} (replay=True captures anyway)")
