"""Clocks, and the loop that checks and times a case's contenders in turn."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._compat import cuda_sleep, tree_leaves
from ..bits import same_bits

Work = Callable[[int], Any]  # takes the number of the call, with which it may rotate its inputs
Clock = Callable[[Work], Callable[[], float]]  # warms the work up; then each call gives microseconds for one

Entries = dict[str, dict[str, Any]]  # by contender, as in the JSON

STOCK, OURS, READING = "stock", "ours", "reading the weights"
# They compute something else, so their outputs are not compared. Only stored results have "no norms".
LIMITS = ("copy", READING, "no norms")


@dataclass
class Case:
    contenders: dict[str, Work]  # stock first
    clock: Clock
    rounds: int = 9
    measures_memory: bool = False


def synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_clock(calls: int = 1, warm_ups: int = 1) -> Clock:
    """For small inputs on a GPU this is the host's time, as the GPU keeps up."""

    def prepare(work: Work) -> Callable[[], float]:
        def sample() -> float:
            synchronise()
            start = time.perf_counter()
            for call in range(calls):
                work(call)
            synchronise()
            return (time.perf_counter() - start) * 1e6 / calls

        for _ in range(warm_ups):
            sample()
        return sample

    return prepare


def _between_events(enqueue: Callable[[], Any]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    enqueue()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def gpu_clock(calls: int = 8) -> Clock:
    """The GPU's time alone: it is kept spinning until the host has queued all the calls."""

    def prepare(work: Work) -> Callable[[], float]:
        def enqueue() -> None:
            for call in range(calls):
                work(call)

        enqueue()
        synchronise()
        start = time.perf_counter()
        enqueue()
        cycles = int((time.perf_counter() - start) * 5e9)  # over twice the host's time, at 2 GHz

        def sample() -> float:
            cuda_sleep(cycles)
            return _between_events(enqueue) / calls

        return sample

    return prepare


def graph_clock(calls: int = 200) -> Clock:
    def prepare(work: Work) -> Callable[[], float]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for call in range(calls):
                work(call)
        graph.replay()
        return lambda: _between_events(graph.replay) / calls

    return prepare


def measure(case: Case) -> dict[str, dict[str, Any]]:
    """For each contender: whether its output is stock's, and its time in each round."""
    results: dict[str, dict[str, Any]] = {}
    expected: list[Tensor] = []
    for name, work in case.contenders.items():
        outputs = [leaf.detach().clone() for leaf in tree_leaves(work(0)) if isinstance(leaf, Tensor)]
        expected = expected or outputs
        results[name] = {"identical": None if name in LIMITS else _identical(outputs, expected), "microseconds": []}
    del expected, outputs

    samplers = {name: case.clock(work) for name, work in case.contenders.items()}
    time_in_turn(samplers, case.rounds, results)
    if case.measures_memory and torch.cuda.is_initialized():
        for name, work in case.contenders.items():
            torch.cuda.reset_peak_memory_stats()
            work(0)
            results[name]["peak_bytes"] = torch.cuda.max_memory_allocated()
    return results


def measure_from_cold(case: Case) -> Entries:
    """With each contender's first call. Stock runs once before, so that nobody pays for what torch sets up once."""
    case.contenders[STOCK](0)
    first = {name: round(wall_clock(warm_ups=0)(work)()) for name, work in case.contenders.items()}
    return {name: {**entry, "first_call_microseconds": first[name]} for name, entry in measure(case).items()}


def time_in_turn(samplers: dict[str, Callable[[], float]], rounds: int, results: dict[str, dict[str, Any]]) -> None:
    """A GPU at its power limit is slower after a hungry contender, so none keeps its neighbours."""
    names, shuffler = list(samplers), random.Random(0)
    for turn in range(rounds):
        names = names[::-1] if turn % 2 else shuffler.sample(names, len(names))
        for name in names:
            results[name]["microseconds"].append(round(samplers[name](), 3))


def _identical(outputs: list[Tensor], expected: list[Tensor]) -> bool:
    return len(outputs) == len(expected) and all(map(same_bits, outputs, expected))
