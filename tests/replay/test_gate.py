"""The gate around a capture, with an entry point that needs no GPU."""

import gc
import os
import sys
import threading
from concurrent import futures

import pytest
import torch
from interrupting import interrupted_at, places_in

from hf_fastnorm.errors import NotNow
from hf_fastnorm.replay.cuda import gate


@pytest.fixture
def other():
    with futures.ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        yield executor


@pytest.fixture
def busy_gpu(monkeypatch):
    """`torch._C._cuda_synchronize` blocks in C until this lock is released."""
    (lock := threading.Lock()).acquire()
    monkeypatch.setattr(torch._C, "_cuda_synchronize", lock.acquire, raising=False)
    return lock


def synchronise(started):
    started.set()
    return torch._C._cuda_synchronize()


def capture():
    with gate.closed_gate():
        pass


def test_it_knows_all_of_torchs_entry_points():
    words = ("synchronize", "emptycache", "emptyhostcache")
    found = {name for name in dir(torch._C) if name.startswith(("_cuda_", "_accelerator_", "_host_"))}
    assert {name for name in found if any(word in name.lower() for word in words)} <= set(gate.ENTRY_POINTS)


def test_another_thread_waits_and_all_is_put_back(other, busy_gpu):
    before, started = dict(vars(torch._C)), threading.Event()
    busy_gpu.release()
    with gate.closed_gate():
        call = other.submit(synchronise, started)
        started.wait()
        with pytest.raises(futures.TimeoutError):
            call.result(0.05)
        assert not gc.isenabled()
    assert call.result() is True
    assert vars(torch._C) == before and gc.isenabled()


@pytest.mark.parametrize("through_the_gate", [False, True])
def test_no_capture_while_a_thread_is_inside(through_the_gate, other, busy_gpu):
    started = threading.Event()
    with gate.closed_gate() if through_the_gate else threading.Lock():
        call = other.submit(synchronise, started)
        started.wait()
        assert not threading.Event().wait(0.05)
    assert not threading.Event().wait(0.05)
    try:
        with pytest.raises(NotNow, match="another thread is waiting"):
            capture()
    finally:
        busy_gpu.release()
    call.result()
    capture()


def test_the_capturing_thread_itself_passes(other, busy_gpu):
    busy_gpu.release()
    with gate.closed_gate():
        assert synchronise(threading.Event())


def test_no_capture_beside_a_library_that_passes_it_by(other, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", sys)
    with pytest.raises(NotNow, match="cupy"):
        capture()


def test_no_capture_while_another_thread_may_time_convolutions(other, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with pytest.raises(NotNow, match="benchmark"):
        capture()


def test_an_interrupt_leaves_it_open(other, busy_gpu):
    before = dict(vars(torch._C))
    for place in range(places_in(capture)):
        interrupted_at(place, capture)
        assert vars(torch._C) == before
        other.submit(capture).result(10)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_meanwhile_finds_it_open(other):
    def slow_capture():
        with gate.closed_gate():
            started.set()
            threading.Event().wait(0.05)

    started = threading.Event()
    other.submit(slow_capture)
    started.wait()
    if not (child := os.fork()):
        os._exit(not (gc.isenabled() and gate._lock.acquire(blocking=False)))
    assert os.waitpid(child, 0)[1] == 0
