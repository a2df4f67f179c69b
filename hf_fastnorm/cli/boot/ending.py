"""Calls a function when the process ends: normally, by `os._exit` as a forked worker does, or by SIGTERM."""

from __future__ import annotations

import atexit
import os
import signal
import sys
from _thread import get_ident
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any

_PATIENCE = 5  # seconds that a process which was told to stop may wait for the function

_set_handler, _get_handler, _exit = signal.signal, signal.getsignal, os._exit


class Ending:
    """Our handler stands in for SIGTERM's default action, and the program is shown the default.

    Libraries chain to a handler that they find, and ours would kill them before their own shutdown. And uvicorn
    imports the application under a handler of its own, then puts the default back and raises the signal again.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function, self._handler = function, self._on_sigterm
        self._is_watching = self._takes_sigterm = False
        # Each holds a process id, so that a forked child starts afresh.
        self._begun = self._done = self._terminated = self._stopping = 0
        self._forking: set[int] = set()  # the threads in which we have blocked SIGTERM

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            atexit.register(self._call)
            self._wrap()
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(before=self._block, after_in_parent=self._unblock, after_in_child=self._in_child)
        self._takes_sigterm = True
        if not _has_native_handler():
            self._replace(signal.SIG_DFL, self._handler)

    def leave_sigterm_alone(self) -> None:
        """A handler in Python must wait for a long native call to return, as the default action need not."""
        self._takes_sigterm = False
        self._replace(self._handler, signal.SIG_DFL)

    def _block(self) -> None:
        """Python drops a signal that reaches a handler just after a fork, so the child would live on."""
        is_ours = _get_handler(signal.SIGTERM) is self._handler
        if is_ours and signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
            self._forking.add(get_ident())

    def _unblock(self) -> None:
        if get_ident() in self._forking:
            self._forking.remove(get_ident())
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    def _in_child(self) -> None:
        self._forking &= {get_ident()}
        if signal.SIGTERM in signal.sigpending():  # it has done nothing to report
            self.leave_sigterm_alone()
        self._unblock()

    def _replace(self, old: Any, new: Any) -> None:
        if _get_handler(signal.SIGTERM) is old:
            with suppress(ValueError):  # only the main thread can
                _set_handler(signal.SIGTERM, new)

    def _wrap(self) -> None:
        def shown(handler: Any) -> Any:
            return signal.SIG_DFL if handler is self._handler else handler

        @wraps(_set_handler)
        def set_handler(signalnum: int, handler: Any) -> Any:
            is_default = self._takes_sigterm and signalnum == signal.SIGTERM and handler == signal.SIG_DFL
            return shown(_set_handler(signalnum, self._handler if is_default else handler))

        @wraps(_get_handler)
        def get_handler(signalnum: int) -> Any:
            return shown(_get_handler(signalnum))

        def exit(status: int) -> Any:
            try:
                self._call_in_a_thread()
            finally:
                _exit(status)

        exit.__module__, exit.__qualname__ = "os", "_exit"  # where pickle looks for it
        signal.signal, signal.getsignal, os._exit = set_handler, get_handler, exit

    def _on_sigterm(self, *_: Any) -> None:
        if self._stopping == os.getpid():  # a parent stops its worker, and multiprocessing does so again at exit
            return
        if self._begun == os.getpid() != self._done:  # `_finish` is at work, and raises it again
            _set_handler(signal.SIGTERM, signal.SIG_DFL)
            self._terminated = os.getpid()
            return
        self._stopping = os.getpid()
        try:
            self._call_in_a_thread()
        finally:
            _set_handler(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)

    def _call_in_a_thread(self) -> None:
        """The interrupted code may hold a lock, or have one of torch's modes on."""
        import threading

        if self._begin():  # here, so that a SIGTERM that comes while the thread starts waits for it
            thread = threading.Thread(target=self._finish, daemon=True)
            thread.start()
            thread.join(_PATIENCE)

    def _call(self) -> None:
        if self._begin():
            self._finish()

    def _begin(self) -> bool:
        """False if this process has begun already."""
        earlier, self._begun = self._begun, os.getpid()
        return earlier != self._begun

    def _finish(self) -> None:
        try:
            self._function()
        finally:
            self._done = os.getpid()
            if self._terminated == os.getpid():
                signal.raise_signal(signal.SIGTERM)


def _has_native_handler() -> bool:
    """The signal module shows one, such as faulthandler's, as the default. Torch has imported ctypes by then."""
    return "ctypes" in sys.modules and bool(sys.modules["ctypes"].pythonapi.PyOS_getsig(signal.SIGTERM))
