"""Finishes a call that its script turned out not to cover, after some of its gaps have run.

The layer's own code runs from the start. That is harmless, since all outside the gaps is free of effects, and each gap
that has run already only gives its result again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import compress
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from .interception import entered, identity_of, intercepted, is_builtin


class Done(NamedTuple):
    """A gap that has run."""

    callee: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    made: Sequence[bool] = ()  # for each argument, whether the layer's code made it, and so will make it again
    errors: list[BaseException] | None = None  # emptied on raising, or the traceback's frames would hold it in a cycle


class Unfinished(NamedTuple):
    """What playing gives if the script does not cover the call."""

    done: list[tuple[Any, ...]]  # as `Done`: the gaps that have run
    is_outdated: bool = True  # and not merely cut short by an error


def resume(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], done: Sequence[Any]) -> Any:
    return intercepted(type(module).forward, partial(_intercept, deque(Done(*each) for each in done)))(
        module, *args, **kwargs
    )


def _intercept(left: deque[Done], callee: Any) -> Any:
    return partial(_call, left, callee) if left and not is_builtin(callee) else callee


def _call(left: deque[Done], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not left:  # the last one was among its arguments
        return callee(*args, **kwargs)
    if identity_of(callee) != identity_of(left[0].callee):
        return entered(callee, partial(_intercept, left), args[0] if args else None)(*args, **kwargs)
    gap = left.popleft()
    owner = (callee.__self__,) if type(callee) is MethodType else ()
    pairs = zip((*owner, *args, *kwargs.values()), (*gap.args, *gap.kwargs.values()), strict=False)
    for now, then in compress(pairs, gap.made):
        _repeat_changes(now, then)
    if gap.errors:
        raise gap.errors.pop()
    return gap.result


def _repeat_changes(now: Any, then: Any) -> None:
    """The gap was given `then`, and may have changed it in place."""
    if now is then or type(now) is not type(then):
        return
    if type(now) is Tensor and now.shape == then.shape and not (now.is_set_to(then) or 0 in now.stride()):
        now.copy_(then)
    elif type(now) is list:
        now[:] = then
    elif type(now) is dict:
        now.clear()
        now.update(then)
