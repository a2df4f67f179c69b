"""When a call is worth a trace. docs/replay.md gives the measurement behind each number."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

CALLS_BEFORE_A_TRACE = 2
TRACE_COST = 32  # in calls of the real code
MAX_TRACES = 8  # that a module keeps
MAX_WORK = {"cuda": 1e10, "cpu": 1e8}  # rows times a large weight's size. Beyond it the device sets the pace.
MAX_COPIED_BYTES = {"cuda": 1 << 20, "cpu": 1 << 14}  # for each kernel: copying takes about as long as its Python
CALLS_BEFORE_A_CHECK = 32  # of one kind of matrix product on a CPU. Its check takes 10 to 150 times as long as one.
MIN_WEIGHT_SIZE = 1 << 16  # of such a product. Below it, calling our kernel costs what that saves.
LENGTHS_BEFORE_A_SEARCH = 2  # for attention's buckets among them. A search builds at least three of cuDNN's plans.
CALLS_FOR_A_CAPTURE = 8  # on average, after as many free ones. One takes three times as long as the real call.
MIN_LAYERS_FOR_TWO_GRAPHS = 16  # in a decoding step. With fewer, a second launch costs about what it hides.


class Debt:
    """What a model's traces have cost beyond what its plays have saved, in calls of single modules."""

    def __init__(self, model: nn.Module, free_traces: int) -> None:
        self.amount, self._free = 0, free_traces
        self._whole_trace = TRACE_COST * sum(1 for _ in model.modules())

    @property
    def excess(self) -> float:
        """In traces of the whole model."""
        return max(self.amount / self._whole_trace - self._free, 0)


class Pace:
    """Counts one module's calls that no trace has served, and says when to make a new one."""

    def __init__(self) -> None:
        self._misses, self._has_played = 0.0, False
        self._unused = 0  # the traces in a row after which no call was served

    def note_play(self) -> None:
        self._has_played, self._unused = True, 0

    def note_refusal(self) -> None:
        self._unused = 0

    def note_miss(self) -> None:
        # A kind of call that comes only between plays, as a prompt does, must first have cost as much as its trace.
        self._misses += CALLS_BEFORE_A_TRACE / TRACE_COST if self._has_played else 1
        self._has_played = False

    def note_trace(self) -> None:
        self._misses, self._unused = 0.0, self._unused + 1

    def is_backing_off(self, debt: Debt) -> bool:
        return self._futile(debt) > 0

    def is_due(self, debt: Debt) -> bool:
        """Each unpaid trace makes the wait four times as long, and each unused one sixteen times."""
        return bool(self._misses > CALLS_BEFORE_A_TRACE * 4 ** self._futile(debt))

    def _futile(self, debt: Debt) -> float:
        return max(2 * (self._unused - 1), debt.excess)


def large_weight_size(module: nn.Module) -> int:
    """Of a matrix that only a tenth exceed: neither an embedding nor an adapter."""
    sizes = sorted(each.numel() for each in module.parameters() if type(each) is nn.Parameter and each.ndim == 2)
    return sizes[len(sizes) * 9 // 10 - 1] if sizes else 1


def main_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The tensor whose rows say how large the call is: the first, masks and positions aside."""
    for value in args:
        if type(value) is Tensor:
            return value
    tensors = {name: value for name, value in kwargs.items() if type(value) is Tensor}
    main = (value for name, value in tensors.items() if "mask" not in name and "position" not in name)
    return next(main, next(iter(tensors.values()), None))
