"""Captures a model's graphs, and owns the memory in which they work.

No tensor in that memory outlasts a launch, and one stream runs its graphs in turn. So they all share a few blocks.
"""

from __future__ import annotations

import ctypes
import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _compat
from ...backends.cuda import nvrtc
from ...backends.cuda.launch import checked, driver, primary_context
from ...errors import Declined, NotNow, declining
from ...isolation import beside_captures, require_free_to_synchronise
from ...program.program import FLOAT_DTYPES
from ...scope import Scope, for_each, in_turn, scoped
from . import copies
from .branches import on_stream, streams_of_capture
from .gate import closed_gate
from .graph import Graph, capturing, current_stream, is_in_green_context
from .memory import free_bytes

MIN_FREE_BYTES = 512 << 20  # a program that only just fits must go on fitting
MAX_STREAMS = 4  # each needs memory of its own
BRANCHES = 3
MAX_BRANCHING_THREADS = 2  # for each of them every branch needs a workspace

PoolId = tuple[int, int]


class Pool:
    """The memory of one model's graphs. It is given back when the pool and its graphs have gone."""

    def __init__(self) -> None:
        self._memories: dict[tuple[int, int], _Memory] = {}  # by device and stream
        self._measured: tuple[object, int] = None, 0

    @property
    def bytes(self) -> int:
        """What torch's allocator holds for it."""
        memories = [*self._memories.values()]
        pools = {pool for memory in memories for pool in (memory.pool, memory.side.workspaces)}
        state = pools, [torch.cuda.memory_reserved(memory.device) for memory in memories]
        if state != self._measured[0]:  # a snapshot of a large model takes milliseconds
            self._measured = state, sum(segment["total_size"] for segment in _segments_of(pools))
        return self._measured[1]

    def capture(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], in_place: Collection[int] = ()
    ) -> Graph:
        """A graph of `function(*inputs)` for the current stream. Raises `Declined` or `NotNow`.

        `inputs` must hold every tensor that the function touches. Those at the places `in_place` are used where they
        lie, as weights should be, and as any that it writes to must be. The others are copied in at each launch.
        The function is called once, and must keep none of the tensors that it makes: nothing runs on the GPU.
        """
        device = _require_capturable(inputs)
        key = device.index, current_stream(device)
        try:
            with closed_gate(), beside_captures(device), _on_device(device), declining("the capture failed"):
                _require_room(device)
                if key not in self._memories:
                    if sum(index == device.index for index, _ in self._memories) >= MAX_STREAMS:
                        raise NotNow("the model runs on too many streams")
                    self._memories[key] = _Memory(device, key[1])
                try:
                    graph = self._memories[key].capture(function, inputs, in_place)
                    _require_room(device)
                except (torch.OutOfMemoryError, _NoRoom):
                    del self._memories[key]  # it has grown too large, and goes with the graphs that it already has
                    raise
                return graph
        except torch.OutOfMemoryError:
            raise NotNow("memory ran out during the capture") from None


class _NoRoom(NotNow):
    pass


def _require_capturable(inputs: Sequence[Any]) -> torch.device:
    """Gives the inputs' GPU."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    if len({tensor.device for tensor in tensors}) != 1 or not tensors[0].is_cuda:
        raise Declined("its tensors are not all on one GPU")
    if reason := nvrtc.missing(tensors[0].device):
        raise Declined(reason)
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise Declined(f"the allocator ({allocator}) cannot set memory aside for a graph")
    caches_casts = torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled()
    if caches_casts and any(tensor.requires_grad and tensor.dtype == torch.float32 for tensor in tensors):
        raise Declined("autocast keeps its own copies of the weights")
    device = tensors[0].device
    require_free_to_synchronise(device)
    if is_in_green_context(device):
        raise NotNow("a green context is current")
    return device


def _require_room(device: torch.device) -> None:
    """What torch has cached does not count: a pool cannot use it."""
    if free_bytes(device) < MIN_FREE_BYTES:
        raise _NoRoom("the GPU has too little free memory")


class _Side(NamedTuple):
    """Streams to capture on, and the pool that holds their workspaces.

    cuBLAS and cuBLASLt keep a workspace for each stream, and the graphs hold its address. Torch can only free all
    workspaces at once, as `torch.compile` does, which would break the user's own graphs. So ours lie in a pool that is
    never given back, and the next model takes over both.
    """

    streams: Sequence[torch.cuda.Stream]  # one for each branch. Our own: torch's are lent to other threads too.
    workspaces: PoolId
    branching: set[int]  # the cuBLAS handles that have workspaces on all of them. A thread borrows one for its life.


# Each with the pool that it served last. They are kept by the device and stream on which the graphs run, so that the
# last model's launches end before the next one's start.
_spare_sides: defaultdict[tuple[int, int], list[tuple[_Side, PoolId]]] = defaultdict(list)
_for_good = Scope()


class _Memory:
    """The allocator's pool for the graphs that run on one stream. Each of them keeps it alive."""

    def __init__(self, device: torch.device, stream: int) -> None:
        self.device, self._stream, self.pool = device, stream, torch.cuda.graph_pool_handle()
        spare, self._lifetime = _spare_sides[device.index, stream], Scope()
        self.side = _taken_from(spare) or _new_side(device)
        self._lifetime.defer(partial(spare.append, (self.side, self.pool)))
        with _allocating_in(device, self.pool, holder=self._lifetime):
            pass

    def capture(
        self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], in_place: Collection[int]
    ) -> Graph:
        device, (streams, workspaces, branching) = self.device, self.side
        copies.kernel(device)
        with on_stream(streams[0]), Scope() as scope:
            self._require_own_memory()
            with _allocating_in(device, workspaces):
                if (handle := torch.cuda.current_blas_handle()) in branching or len(branching) < MAX_BRANCHING_THREADS:
                    branching.add(handle)
                else:
                    streams = streams[:1]
                for stream in streams:
                    _make_workspaces(stream, inputs)
            scope.change(
                partial(streams_of_capture.update, {streams[0].cuda_stream: streams}), streams_of_capture.clear
            )
            with _allocating_in(device, self.pool):
                return Graph(function, inputs, in_place, device, self._stream, owner=self)

    def _require_own_memory(self) -> None:
        """Tries whether a new tensor really comes from the pool."""
        with _allocating_in(self.device, self.pool):
            _probe = torch.empty(1, device=self.device)
        if _compat.cuda_check_pool_allocations(self.device.index, self.pool, set()):  # it is empty
            raise NotNow("torch's allocator does not cache, or another memory pool is in use")


def _taken_from(spare: list[tuple[_Side, PoolId]]) -> _Side | None:
    """Not one that has left memory in use in its last pool: some other library may keep that for the stream."""
    for index, (_, pool) in enumerate(spare):
        if not any(segment["allocated_size"] for segment in _segments_of({pool})):
            return spare.pop(index)[0]
    return None


def _segments_of(pools: Collection[PoolId]) -> list[dict[str, Any]]:
    """Given a pool, `memory_snapshot` frees the integers of its id, and crashes from 257 on (pytorch#196366)."""
    snapshot = torch.cuda.memory_snapshot
    can_skip_history = "include_traces" in inspect.signature(snapshot).parameters  # from torch 2.11
    options = {"include_traces": False} if can_skip_history else {}
    return [segment for segment in snapshot(**options) if segment["segment_pool_id"] in pools] if pools else []


def _new_side(device: torch.device) -> _Side:
    streams = [
        checked(driver().cuStreamCreate(driver().CUstream_flags.CU_STREAM_NON_BLOCKING)) for _ in range(BRANCHES)
    ]
    side = _Side(
        [torch.cuda.ExternalStream(int(each), device) for each in streams], torch.cuda.graph_pool_handle(), set()
    )
    with _allocating_in(device, side.workspaces, holder=_for_good):
        return side


def _make_workspaces(stream: torch.cuda.Stream, inputs: Sequence[Any]) -> None:
    """Has this thread's cuBLAS and cuBLASLt allocate theirs, if they have none for the stream."""
    # Kernels for a dtype that the model does not use would have to be loaded.
    dtypes = (value.dtype for value in inputs if isinstance(value, Tensor) and value.dtype in FLOAT_DTYPES)
    with on_stream(stream):
        torch.cuda.current_blas_handle()
        square = torch.empty(16, 16, dtype=next(dtypes, torch.float32), device=stream.device)
        with capturing(stream.cuda_stream, ctypes.c_void_p(), Scope()):  # it must not run: a graph may be using them
            torch.addmm(square[0], square, square)


@scoped
def _on_device(scope: Scope, device: torch.device) -> None:
    scope.take(partial(_compat.cuda_exchange_device, device.index), _compat.cuda_maybe_exchange_device)
    checked(driver().cuCtxSetCurrent(primary_context(device.index)))  # a new thread has none yet
    # A cast that the function left in autocast's cache would never have been computed.
    scope.set(torch.set_autocast_cache_enabled, False, before=torch.is_autocast_cache_enabled())


@scoped
def _allocating_in(scope: Scope, device: torch.device, pool: PoolId, holder: Scope | None = None) -> None:
    """Sends this thread's allocations to the pool. That counts as a use of the pool, which ends with `holder`."""
    begun: list[PoolId] = []
    (holder or scope).defer(for_each(partial(_compat.cuda_release_pool, device.index), begun))
    begin = partial(_compat.cuda_begin_allocating, device.index, pool)
    scope.change(in_turn(begin, partial(begun.append, pool)), partial(_compat.cuda_end_allocating, device.index, pool))
