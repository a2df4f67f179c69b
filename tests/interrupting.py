"""Sends a signal at a chosen one of the places where Python can run a handler."""

import gc
import signal
import sys

import torch

import hf_fastnorm

PACKAGE = hf_fastnorm.__path__[0]


def _is_ours(frame):
    return frame is not None and frame.f_code.co_filename.startswith(PACKAGE)


def interrupted_at(place, work, kind=TimeoutError):
    """Runs `work`, and has a handler raise at that place in the package's code, or at the start of what it calls.

    Gives how many places it passed. The error must arrive if the place was reached.
    """
    passed, has_arrived, where = 0, False, None

    def handler(number, frame):
        raise kind("too late")

    def profile(frame, event, _):
        nonlocal passed, where
        # A generator that is being closed is resumed too, but no handler runs there.
        is_start = event == "call" and not frame.f_code.co_flags & 0x20
        if (event == "c_return" and _is_ours(frame)) or (is_start and (_is_ours(frame) or _is_ours(frame.f_back))):
            passed += 1
            if passed == place + 1:
                where = f"{event} in {frame.f_code.co_name}, {frame.f_code.co_filename}:{frame.f_lineno}"
                signal.raise_signal(signal.SIGUSR1)

    before, state = signal.signal(signal.SIGUSR1, handler), torch_state()
    try:
        sys.setprofile(profile)
        work()
    except kind:
        has_arrived = True
        assert torch_state() == state, f"after the {where}"
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGUSR1, before)
    assert has_arrived == (passed > place), f"the error at the {where} was lost"
    return passed


def places_in(work):
    return interrupted_at(sys.maxsize, work)


def torch_state():
    c = torch._C
    state = {
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), c._is_multithreading_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
        "autocast's cache": torch.is_autocast_cache_enabled(),
        "function modes": [*map(c._get_function_stack_at, range(c._len_torch_function_stack()))],
        "dispatch modes": [*map(c._get_dispatch_stack_at, range(c._len_torch_dispatch_stack()))],
        "subclasses": c._is_torch_function_enabled(),
        "keys": (str(c._dispatch_tls_local_include_set()), str(c._dispatch_tls_local_exclude_set())),
        "transforms": len(c._functorch.get_interpreter_stack() or ()),
        "saving hooks": c._autograd._top_saved_tensors_default_hooks(True),
        "denormals": sys.float_info.min / 2 > 0,
        "collector": gc.isenabled(),
    }
    if torch.cuda.is_initialized():
        state["stream"] = torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()
        state["entry points"] = c._cuda_synchronize, c._cuda_emptyCache
    return state
