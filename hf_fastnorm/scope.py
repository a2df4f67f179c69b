"""Changes that are undone whenever a signal comes.

A signal handler can raise at the start of any Python function and after any call. So a Python `__exit__` may never
run, and what is raised in a Python finaliser is lost. But no handler runs in the middle of one call of C code. Here
each change is one such call together with the note of how to undo it, and all the undoing is one more.
"""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial, wraps
from itertools import starmap
from operator import methodcaller
from typing import Any, Concatenate, ParamSpec

Action = Callable[[], object]  # written in C, or a `partial` of such a function
Parameters = ParamSpec("Parameters")

_call = methodcaller("__call__")


def for_each(function: Callable[[Any], object], items: Iterable[Any]) -> Action:
    """An action that calls `function` on the items. It reads them only then."""
    return partial(deque, map(function, items), 0)


def in_turn(*actions: Action) -> Action:
    """One action that does them all, once."""
    return for_each(_call, actions)


class Scope(io.IOBase):
    """Undoes its changes, the last first, at the end of its `with` block or when it is freed.

    It is no file, but `IOBase` has an `__exit__` and a finaliser in C that do nothing but call `close`.
    """

    def __init__(self, on_entry: Callable[[Scope], None] = lambda scope: None) -> None:
        self._on_entry, self._undoing = on_entry, list[Action | None]([None])
        vars(self)["close"] = for_each(_call, iter(self._undoing.pop, None))

    def __enter__(self) -> Scope:
        try:
            self._on_entry(self)
        except BaseException:
            self.close()
            raise
        return self

    def defer(self, undo: Action) -> None:
        self._undoing.append(undo)

    def change(self, do: Action, undo: Action) -> None:
        in_turn(do, partial(self._undoing.append, undo))()

    def take(self, remove: Action, put_back: Callable[[Any], object]) -> None:
        """Calls `remove()` now, and at the end `put_back` on what that gave."""
        taken: list[object] = []
        self.change(partial(taken.extend, map(_call, [remove])), for_each(put_back, taken))

    def set(self, setter: Callable[[Any], object], value: object, before: object) -> None:
        self.change(partial(setter, value), partial(setter, before))

    def enter(self, manager: Callable[..., Any], *args: object) -> None:
        """Enters `manager(*args)`, which is written in C. Some of torch's already act when they are made."""
        made: list[object] = []
        enter = in_turn(partial(made.extend, starmap(manager, [args])), for_each(methodcaller("__enter__"), made))
        self.change(enter, for_each(methodcaller("__exit__", None, None, None), made))


def scoped(function: Callable[Concatenate[Scope, Parameters], None]) -> Callable[Parameters, Scope]:
    """As `contextlib.contextmanager`, for a function that makes its changes through the scope that it is given."""

    @wraps(function)
    def manager(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Scope:
        return Scope(lambda scope: function(scope, *args, **kwargs))

    return manager
