"""Decomposes a function: runs it on probes, and notes which of torch's operators it calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..errors import Declined, declining
from ..modes import without_modes
from .aten_calls import AtenCall, AtenTensor, OperatorLog, ShapeLog, calls_between, flattened
from .moves import PICKS
from .probes import Scale, is_dense, seeded
from .schedule import Work

# Runs the function with `probe_for(tensor)` in the place of each tensor that it is given or reads.
Run = Callable[[Callable[[Tensor], Tensor]], Any]

SIZE_ARGUMENTS = ("size", "input_sizes", "repeats")
WHOLE_DIMENSION = 1 << 62  # a slice without an end has one beyond this


class Decomposition:
    """Call it under `isolated`. Raises `Declined`."""

    def __init__(
        self, run: Run, probe_for: Callable[[Tensor, int], Tensor], log: OperatorLog, scale: Scale, gradients: bool
    ) -> None:
        self.log, self.scale, self.gradients = log, scale, gradients
        self.operands: list[AtenTensor] = []

        def operand(tensor: Tensor) -> Tensor:
            with without_modes(), _compat.DisableTorchFunction(), torch.no_grad():
                probe = probe_for(tensor, len(self.operands))
                probe = nn.Parameter(probe, False) if isinstance(tensor, nn.Parameter) else probe
                self.operands.append(self.log.given(probe.requires_grad_(tensor.requires_grad)))
            return probe

        with declining("it does not run on a trial input"), torch.set_grad_enabled(gradients), self.log:
            returned = run(operand)
        self.returns_tuple = type(returned) is tuple
        results = returned if self.returns_tuple else (returned,)
        if not results or not all(isinstance(each, Tensor) for each in results):
            raise Declined(f"it returns a {type(returned).__name__}, not one or more tensors")
        self.results = tuple(map(self.log.value, results))
        self.calls = calls_between((), self.results)
        if any(
            value.probe.requires_grad > each.requires_grad for each, value in zip(results, self.results, strict=True)
        ):
            raise Declined("gradients are needed, and it detaches its result")

    @property
    def work(self) -> Work:
        return Work(tuple(self.operands), self.results, self.scale)

    @property
    def named_sizes(self) -> set[int]:
        """The leading sizes among the calls' arguments, which the code may have taken from anywhere."""
        given = (call.arguments.get(name, ()) for call in self.calls for name in SIZE_ARGUMENTS)
        return {size for size in flattened(given) if self.scale.is_scaled(size)}


def decompose(run: Run, tensors: Sequence[Tensor], gradients: bool) -> Decomposition:
    """`tensors` are those among the function's arguments. Raises `Declined`."""
    widths = {width for tensor in tensors for width in tensor.shape[-1:]}
    for _ in range(2):
        found = _on_probes(run, Scale.avoiding(widths), gradients)
        seen = {width for value in _values(found) for width in value.probe.shape[-1:]}
        # A width that the code makes up may happen to have one of the primes as a factor.
        confusing = {width for width in seen if found.scale.is_scaled(width)}
        if not confusing:
            break
        widths |= confusing
    _require_general(found)
    return found


def _on_probes(run: Run, scale: Scale, gradients: bool) -> Decomposition:
    def probe(tensor: Tensor, number: int) -> Tensor:
        if not tensor.numel():
            raise Declined("the input has no rows")
        device = torch.device("cpu") if tensor.is_meta else tensor.device
        return seeded(scale.shrink(tensor), tensor.dtype, device, number)

    return Decomposition(run, probe, OperatorLog(), scale, gradients)


def _values(found: Decomposition) -> list[AtenTensor]:
    return [*found.operands, *(value for call in found.calls for value in call.results if value is not None)]


def _require_general(found: Decomposition) -> None:
    if not all(value.probe.numel() for value in found.results):
        raise Declined("its result is empty")
    memories = [value.memory for value in found.results]
    if len({*memories}) < len(memories) or any(value.memory in memories for value in found.operands):
        raise Declined("it returns its input, a view of that, or one tensor twice")
    for value in found.results:
        whole = value.probe.untyped_storage().nbytes() == value.probe.nbytes
        if not whole or not is_dense(value.probe):
            raise Declined("it returns a part of a larger tensor, or an expanded one")
    for call in found.calls:
        picks = call.name in PICKS and not _takes_all(call)
        if picks and found.scale.is_scaled(call.inputs[0].probe.shape[call.arguments["dim"]]):
            raise Declined("it picks some of its input's rows")
        if call.name == "roll":  # by a multiple of the probe's size, it would seem to move nothing
            shape = call.inputs[0].probe.shape
            if any(found.scale.is_scaled(shape[dim]) for dim in call.arguments["dims"] or range(len(shape))):
                raise Declined("it moves values between rows")


def _takes_all(call: AtenCall) -> bool:
    if call.name != "slice":
        return False
    start, end, step = (call.arguments[name] for name in ("start", "end", "step"))
    return not start and (end is None or end >= WHOLE_DIMENSION) and step == 1


def confirmed_strides(found: Decomposition, run: Run, scale: Scale) -> list[tuple[int, ...]]:
    """Runs the function on the real tensors. Gives its results' strides if it does the same there, or raises."""
    real = Decomposition(run, lambda tensor, number: tensor.detach(), ShapeLog(), Scale(), found.gradients)

    def described(call: AtenCall, grow: Callable[[int], int], places: dict[AtenTensor, int]) -> list[Any]:
        arguments = [each for name, each in call.arguments.items() if name not in SIZE_ARGUMENTS]
        results = [each.probe for each in call.results if each is not None]
        return [
            call.operator,
            [places[each] if isinstance(each, AtenTensor) else each for each in flattened(arguments)],
            [(each.dtype, [*map(grow, each.shape)], _memory_order(each)) for each in results],
        ]

    def outline(each: Decomposition, grow: Callable[[int], int]) -> list[Any]:
        places = {value: place for place, value in enumerate(_values(each))}
        return [[described(call, grow, places) for call in each.calls], [places[value] for value in each.results]]

    if outline(found, scale.grow) != outline(real, int):
        raise Declined("for this shape it computes something else")
    return [value.probe.stride() for value in real.results]


def _memory_order(tensor: Tensor) -> list[int]:
    return sorted((dim for dim, size in enumerate(tensor.shape) if size > 1), key=tensor.stride)
