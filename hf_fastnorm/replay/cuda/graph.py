"""One segment of one layer as a CUDA graph.

It copies its inputs in and its outputs out, so it behaves as a function does: what it gives is the caller's to keep.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...backends.cuda.launch import checked, driver
from ..script import Segment
from .copies import CopyNode
from .layouts import ALIGNMENT, Outputs, span, staging_for
from .pool import Pool


class Graph:
    """`moving` and `weights` are the places of the tensors among the inputs. It keeps none of them alive."""

    def __init__(
        self, segment: Segment, inputs: Sequence[Any], moving: Sequence[int], weights: Sequence[int], pool: Pool
    ) -> None:
        self.pool, self._moving, self._weights = pool, moving, weights
        self._weight_addresses = [inputs[at].data_ptr() for at in weights]
        self._lock, self._launch = threading.Lock(), driver().cuGraphLaunch
        captured: list[Any] = []
        weakref.finalize(self, _destroy, captured).atexit = False  # type: ignore[misc]
        with pool.capturing(captured) as stream:
            staged = [staging_for(each) if at in moving else each for at, each in enumerate(inputs)]
            inner, sizes = [staged[at].data_ptr() for at in moving], [span(staged[at]) for at in moving]
            self._in = CopyNode(pool.device, stream, inner, sizes, inwards=True)
            outputs = segment(*staged)
            self._outputs = Outputs(outputs, staged)
            self._out = CopyNode(pool.device, stream, self._outputs.captured, self._outputs.sizes, inwards=False)
        self._executable = checked(driver().cuGraphInstantiate(captured[0], 0))
        captured.append(self._executable)
        self._residues = [each % ALIGNMENT for each in inner]

    def has_weights_of(self, inputs: Sequence[Any]) -> bool:
        return [inputs[at].data_ptr() for at in self._weights] == self._weight_addresses

    def play(self, inputs: Sequence[Any], stream: int) -> Sequence[Tensor] | None:
        """For the captured shapes and strides. None if a weight has moved, or an input is aligned otherwise."""
        if not self.has_weights_of(inputs):
            return None
        sources = [inputs[at].data_ptr() for at in self._moving]
        new = [allocate() for allocate in self._outputs.allocators]
        targets = [each.data_ptr() for each in new]
        with self._lock:
            if sources != self._in.addresses:
                if [each % ALIGNMENT for each in sources] != self._residues or 0 in sources:
                    return None
                self._in.point_at(self._executable, sources)
            if targets != self._out.addresses:
                self._out.point_at(self._executable, targets)
            if (answer := self._launch(self._executable, stream))[0]:
                checked(answer)
        return new if self._outputs.finish is None else self._outputs.finish([*new, *inputs])


def _destroy(captured: list[Any]) -> None:
    """The driver waits for launches that are under way."""
    for destroy, each in zip((driver().cuGraphDestroy, driver().cuGraphExecDestroy), captured, strict=False):
        destroy(each)
