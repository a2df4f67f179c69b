"""Turns work on probes into a function of real tensors, which allocates the results and launches the kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..backends import selection
from ..backends.interface import Backend, Launch, Task
from ..errors import BackendFailure, Declined, NotNow, declining
from ..isolation import isolated
from ..modes import without_modes
from ..program.aten_calls import AtenTensor
from ..program.probes import Parked, Scale
from ..program.schedule import Schedule, Work, by_torch, schedule
from .inline_cache import Operands, bind_run
from .operands import is_aligned
from .tasks import Placed, task_of
from .torch_calls import TorchCall, torch_calls

_AS_IT_IS = nullcontext()
_device_count = cache(torch.accelerator.device_count)


class Options(NamedTuple):
    numerics: str = "exact"
    backend: str = "auto"
    strict: bool = False  # raise instead of running the original code


class Placement(NamedTuple):
    """The real tensors that work is planned for."""

    tensors: Operands  # those of the work's given values. Any further ones receive its results.
    scale: Scale
    strides: Mapping[AtenTensor, tuple[int, ...]] = {}  # of results, where those do not follow from the decomposition
    alone: bool = False  # the one result is wanted by itself, not in a tuple


class Runner(NamedTuple):
    backend: str | None  # None if torch does it all
    run: Callable[[Operands], Any]
    sums_columns: bool = False


class Planner:
    """Its schedules serve all shapes."""

    def __init__(self, work: Work, parked: Parked | None = None) -> None:
        self.work, self._parked = work, parked or Parked(())
        self._schedules: dict[tuple[str, bool], Schedule | str] = {}

    def runner(self, placement: Placement, options: Options) -> Runner:
        """Raises `Declined`."""
        devices = {tensor.device for tensor in placement.tensors}
        if len(devices) > 1:
            raise Declined(f"its tensors are on {' and '.join(sorted(map(str, devices)))}")
        return selection.first_that_serves(devices.pop(), options.backend, partial(self._runner_on, placement, options))

    def runner_by_torch(self, placement: Placement) -> Runner:
        return Runner(None, self._in_steps(by_torch(self.work), placement, (), None))

    def _runner_on(self, placement: Placement, options: Options, backend: Backend) -> Runner:
        # Whether a kernel can also sum a weight's gradient depends on the number of rows.
        if not self.work.has_original and backend.supports("column_sum", torch.float32):
            summing = self._schedule(backend, placement, sums_columns=True)
            if any(slot.shared for each in summing.programs for slot in each.program.results):
                try:
                    return self._runner_for(summing, placement, options, backend)._replace(sums_columns=True)
                except (NotNow, BackendFailure):
                    raise
                except Declined:
                    pass
        return self._runner_for(self._schedule(backend, placement, sums_columns=False), placement, options, backend)

    def _schedule(self, backend: Backend, placement: Placement, sums_columns: bool) -> Schedule:
        def supports(operation: str, dtype: torch.dtype) -> bool:
            return (sums_columns or operation != "column_sum") and backend.supports(operation, dtype)

        key = backend.NAME, sums_columns
        if key not in self._schedules:
            with without_modes(), isolated(placement.tensors[0].device):
                try:
                    with declining("no program could be made of it"), self._parked.restored():
                        self._schedules[key] = schedule(self.work, supports)
                except Declined as reason:
                    self._schedules[key] = str(reason)
        if isinstance(found := self._schedules[key], str):
            raise Declined(found)
        return found

    def _runner_for(self, scheduled: Schedule, placement: Placement, options: Options, backend: Backend) -> Runner:
        if not scheduled.programs:
            return self.runner_by_torch(placement)
        work, (tensors, scale, _, alone) = self.work, placement
        device, in_place = tensors[0].device, len(tensors) > len(work.given)
        placed = {
            value: Placed(index, tensor.stride(), is_aligned(tensor))
            for index, (value, tensor) in enumerate(zip((*work.given, *work.results), tensors, strict=False))
        }
        # After the given tensors a launch takes those that torch makes first, then the new ones.
        made_first, stored = scheduled.loaded.keys() - placed.keys(), scheduled.stored.keys() - placed.keys()
        prepared = [value for value in scheduled.loaded if value in made_first]
        new = [value for value in dict.fromkeys((*work.results, *scheduled.stored)) if value in stored]
        for index, value in enumerate((*prepared, *new), start=len(tensors)):
            placed[value] = Placed(index, placement.strides.get(value) or scale.grow_all(value.probe.stride()))
        if in_place and (scheduled.after or new):
            raise Declined("torch would have to finish what the kernel writes")

        tasks = [task_of(each, placed, scale, device, options.numerics == "exact") for each in scheduled.programs]
        tasks = [task._replace(in_place=True) if in_place else task for task in _joined(tasks)]
        launch = _one_after_another([selection.checked_kernel(backend, task).bind(task.jobs) for task in tasks])
        allocators = tuple(
            allocator(scale.grow_all(value.probe.shape), placed[value].strides, scheduled.stored[value], device)
            for value in new
        )
        if not scheduled.before and not scheduled.after and (in_place or tuple(new) == work.results):
            return Runner(backend.NAME, bind_run(allocators, launch, alone))
        strides = {value: placed[value].strides for value in prepared}
        widened = [value for value in new if scheduled.stored[value] != value.probe.dtype]
        kernels = _Kernels(strides, new, widened, bind_run(allocators, launch, False))
        return Runner(backend.NAME, self._in_steps(scheduled, placement, prepared, kernels))

    def _in_steps(
        self, scheduled: Schedule, placement: Placement, prepared: Sequence[AtenTensor], kernels: _Kernels | None
    ) -> Callable[[Operands], Any]:
        work, scale = self.work, placement.scale
        after = torch_calls(scheduled.after, {*work.results}, scale)
        kept = {*prepared, *work.results, *(each for call in scheduled.after for each in call.inputs)}
        before = torch_calls(scheduled.before, kept, scale)
        results = () if len(placement.tensors) > len(work.given) else work.results
        return partial(_run_in_steps, work, before, kernels, after, results, placement.alone)


class _Kernels(NamedTuple):
    prepared: dict[AtenTensor, tuple[int, ...]]  # what torch makes for them, with the strides that they count on
    new: list[AtenTensor]
    widened: list[AtenTensor]  # sums over the rows, which are kept in float32 until they are whole
    run: Callable[[Operands], Operands | None]


def _run_in_steps(
    work: Work,
    before: list[TorchCall],
    kernels: _Kernels | None,
    after: list[TorchCall],
    results: tuple[AtenTensor, ...],
    alone: bool,
    operands: Operands,
) -> Any:
    tensors = dict(zip(work.given, operands, strict=False))
    # The decomposition holds autocast's casts already. Gradients are tracked only for a second derivative.
    with _compat.DisableAutocast(), torch.no_grad() if work.has_original and torch.is_grad_enabled() else _AS_IT_IS:
        for call in before:
            call(tensors)
        if kernels is not None:
            prepared = [_with_strides(tensors[value], strides) for value, strides in kernels.prepared.items()]
            if (made := kernels.run((*operands, *prepared))) is None:
                return None
            tensors.update(zip(kernels.new, made, strict=True))
            for value in kernels.widened:
                tensors[value] = tensors[value].to(value.probe.dtype)
            del prepared, made
        for call in after:
            call(tensors)
    return tensors[results[0]] if alone else tuple([tensors[value] for value in results])


def _with_strides(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    if tensor.stride() == strides and is_aligned(tensor):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def _joined(tasks: list[Task]) -> list[Task]:
    """Queries and keys have the same program, and go in one launch."""
    if len(tasks) != 2 or tasks[0].program != tasks[1].program:
        return tasks
    return [tasks[0]._replace(jobs=tasks[0].jobs + tasks[1].jobs, aligned=tasks[0].aligned and tasks[1].aligned)]


def _one_after_another(launches: list[Launch]) -> Launch:
    return launches[0] if len(launches) == 1 else lambda *tensors: all(launch(*tensors) for launch in launches)


def allocator(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    # Inductor's allocators skip the dispatcher, but know only the current device.
    direct: Any = getattr(_compat.dynamo_guards, f"_empty_strided_{device.type}", None)
    if direct is not None and (device.type == "cpu" or _device_count() == 1):
        return partial(direct, shape, strides, dtype)
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
