"""A layer's call that lacks only its last segment. The model's loop carries it in the place of the result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .resuming import resume

if TYPE_CHECKING:
    from .tape import Tape


class Tail:
    __slots__ = ("args", "done", "inputs", "kwargs", "placeholder", "result", "tape")

    # The replayer sets these.
    tape: Tape
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placeholder: Tensor  # laid out as the result will be, for the next layer's guard

    def __init__(self, done: Sequence[Any], inputs: Sequence[Any]) -> None:
        self.done, self.inputs = done, inputs  # the gaps that have run, and what the last segment takes
        self.result: Any = None  # until that segment has run, alone or joined

    def finish(self) -> Any:
        """Runs the last segment alone, unless it has run."""
        if self.result is None:
            with suppress(Exception):  # the layer's own code will meet the error too, and raise it from the right line
                self.end(*self.tape.segments[-1](*self.inputs))
        if self.result is None:
            self.end(resume(self.args[0], self.args[1:], self.kwargs, self.done))
        return self.result

    def end(self, result: Any) -> None:
        """The loop holds on to a tail for the whole next layer, so its tensors go now."""
        self.result, self.done, self.inputs, self.args = result, (), (), ()
