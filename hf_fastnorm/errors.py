"""Why a call does not run on a kernel, and which errors must reach the caller instead."""

from __future__ import annotations

import dis
import inspect
import signal
import warnings
from functools import partial
from traceback import walk_stack, walk_tb
from types import CodeType, FrameType
from typing import Any

import torch

from . import _compat
from .debug import debug


class Declined(Exception):
    """No kernel covers this call. The message tells the user why."""


class NotNow(Declined):
    """The same call may be covered later, so this answer must not be remembered."""


class BackendFailure(Declined):
    """The back end ought to cover the call, but cannot run here."""


class Mismatch(BackendFailure):
    """A kernel failed its self-check."""


def raise_if_foreign(error: BaseException) -> None:
    """Raises `error`, or one that it is chained to, if that came from outside the code that was running.

    That is an interrupt, what a signal handler raised, or what another thread threw in. The original code would not
    meet it again, so call this in every `except` that leads to a fallback. Narrow ones too: a `TimeoutError` is an
    `OSError`.
    """
    foreign = _foreign_in(error)
    try:
        if foreign is not None:
            raise foreign
    finally:
        del error, foreign  # the traceback holds this frame, and the cycle would keep the callers' tensors alive


def _foreign_in(error: BaseException) -> BaseException | None:
    # What one of the callers is handling is in the chain too, but that has already arrived.
    callers = {frame for frame, _ in walk_stack(_compat.getframe(2))}
    callers -= {frame for frame, _ in walk_tb(error.__traceback__)}
    chain = [error]
    for link in chain:
        if link is error or link.__traceback__ is None or link.__traceback__.tb_frame not in callers:
            if _is_interrupt(link) or _is_thrown_in(link) or _is_from_handler(link):
                return link
            earlier = (link.__cause__, link.__context__)
            chain += [other for other in earlier if other is not None and other not in chain]
    return None


def _is_interrupt(error: BaseException) -> bool:
    """Not all that escapes `except Exception` is one: a tracer of ours ends a call that way too."""
    return not isinstance(error, Exception | GeneratorExit) and not _is_ours(type(error).__module__)


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == __package__


def _is_from_handler(error: BaseException) -> bool:
    installed = set(map(_code_of, filter(callable, map(signal.getsignal, signal.valid_signals()))))
    return any(frame.f_code in installed or _was_given_its_caller(frame) for frame, _ in walk_tb(error.__traceback__))


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, partial):
        handler = handler.func
    return getattr(handler if inspect.isroutine(handler) else type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts. That shows one which is no longer installed."""
    if frame.f_back is None or _is_ours(frame.f_globals.get("__name__", "")):
        return False  # ours may still be running, and `f_locals` would keep their variables alive
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += rest if type(rest) is tuple else ()
    return any(argument is frame.f_back for argument in arguments)


def _is_thrown_in(error: BaseException) -> bool:
    """`PyThreadState_SetAsyncExc` takes a class. So its error is made without arguments, where no `raise` stands."""
    last = error.__traceback__
    if last is None or isinstance(error, StopIteration):
        return False
    while last.tb_next is not None:
        last = last.tb_next
    if dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS":
        return False
    initialise = type(error).__init__
    if inspect.isfunction(initialise):  # it may supply a message of its own
        return initialise.__code__.co_argcount - len(initialise.__defaults__ or ()) <= 1
    return not error.args


# These two are classes. On Python 3.12, a generator that ends an exception leaves a cycle with its callers' frames.
class ignoring:
    """As `contextlib.suppress`, but foreign errors pass."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        try:
            if isinstance(error, self._kinds):
                raise_if_foreign(error)
            return isinstance(error, self._kinds)
        finally:
            del error


class declining:
    """Around work on probes. Whatever goes wrong there, the original code can still run."""

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if isinstance(error, Exception) and not isinstance(error, Declined | torch.OutOfMemoryError):
                raise_if_foreign(error)
                debug(self._what, error)
                raise Declined(f"{self._what} ({describe(error)})") from error
        finally:
            del error


def describe(error: BaseException) -> str:
    """In few enough words for a report."""
    cause = str(error).partition("\n")[0][:120]
    return f"{type(error).__name__}: {cause}"


_warned: dict[str, object] = {}


def warn_once(topic: str, message: str) -> None:
    token = object()
    if _warned.setdefault(topic, token) is token:  # atomic, so two threads cannot both warn
        warnings.warn(f"hf_fastnorm: {message}", RuntimeWarning, stacklevel=2)
