"""Which errors may lead to a fallback: only those that the code which ran raised by itself."""

import ctypes
import gc
import signal
import threading
import weakref
from functools import partial

import pytest
import torch

from hf_fastnorm.errors import Declined, declining, ignoring


class Late(Exception):
    def __init__(self):
        super().__init__("too late")


def plain(kind, number, frame):
    raise kind


def tidy(kind, number, frame):
    del number, frame
    raise kind


def once(kind, *arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise kind


class Alarm:
    def __init__(self, kind):
        self.kind = kind

    def __call__(self, number, frame):
        frame = None  # noqa: F841
        raise self.kind

    def ring(self, number, frame):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise self.kind


HANDLERS = {
    "function": lambda kind: lambda *arguments: plain(kind, *arguments),
    "partial that deletes its arguments": lambda kind: partial(tidy, kind),
    "partial that uninstalls itself": lambda kind: partial(once, kind),
    "callable": Alarm,
    "method that uninstalls itself": lambda kind: Alarm(kind).ring,
}


@pytest.fixture
def install():
    before = signal.getsignal(signal.SIGUSR1)
    yield partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, KeyError, Late, KeyboardInterrupt])
@pytest.mark.parametrize("handler", HANDLERS)
@pytest.mark.parametrize("around", [partial(declining, "it failed"), partial(ignoring, Exception)])
def test_a_handlers_error_passes(install, around, handler, kind):
    install(HANDLERS[handler](kind))
    with pytest.raises(kind), around():
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("hidden", [False, True])
def test_a_handlers_error_is_taken_from_under_another(install, hidden):
    def wrapping():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except Exception as error:
            raise ValueError("wrapped") from (None if hidden else error)

    install(Alarm(Late))
    with pytest.raises(Late), declining("it failed"):
        wrapping()


def test_an_error_that_has_arrived_does_not_come_again(install):
    def retry():
        with pytest.raises(Declined, match="ZeroDivisionError"), declining("it failed"):
            divmod(1, 0)

    install(Alarm(Late))
    with pytest.raises(Late):
        try:
            signal.raise_signal(signal.SIGUSR1)
        finally:
            retry()


@pytest.mark.parametrize("kind", [TimeoutError, Late])
def test_an_error_thrown_in_by_another_thread_passes(kind):
    target = ctypes.c_ulong(threading.get_ident())
    thrower = threading.Thread(target=ctypes.pythonapi.PyThreadState_SetAsyncExc, args=(target, ctypes.py_object(kind)))
    with pytest.raises(kind), declining("it failed"):
        thrower.start()
        thrower.join()


def bare():
    raise NotImplementedError


@pytest.mark.parametrize(
    "work",
    [
        bare,
        lambda: torch.ones(2) @ torch.ones(3),
        lambda: {}[0],
        lambda: next(iter(())),
        lambda: plain(Late, 0, 0),
        lambda: signal.Signals(-1),
    ],
)
def test_the_codes_own_errors_lead_to_a_fallback(work):
    with pytest.raises(Declined), declining("it failed"):
        work()


@pytest.mark.parametrize("fail", [bare, partial(signal.raise_signal, signal.SIGUSR1)])
def test_looking_at_an_error_keeps_nothing_alive(install, fail):
    def work(tensor):
        with ignoring(Exception):
            fail()

    install(Alarm(Late))
    tensor = torch.ones(1)
    alive = weakref.ref(tensor)
    gc.disable()
    try:
        try:
            work(tensor)
        except Late:
            del tensor
        else:
            del tensor
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("manager", [ignoring(OSError), declining("it failed")], ids=["ignoring", "declining"])
@pytest.mark.parametrize("is_foreign", [False, True])
def test_an_error_leaves_no_cycle_that_holds_its_callers_tensors(manager, is_foreign):
    def handler(number, frame):
        raise TimeoutError("too late")

    def call(tensor):
        try:
            with manager:
                if is_foreign:
                    signal.raise_signal(signal.SIGINT)
                raise OSError("missing")
        except (Declined, TimeoutError):
            pass

    before, tensor = signal.signal(signal.SIGINT, handler), torch.ones(1)
    reference = weakref.ref(tensor)
    gc.disable()
    try:
        call(tensor)
        del tensor
        assert reference() is None
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, before)
