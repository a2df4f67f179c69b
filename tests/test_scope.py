"""Our context managers leave nothing behind, wherever a signal comes."""

import gc
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from interrupting import interrupted_at, places_in, torch_state
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm.backends.cpu.tables import _flushing
from hf_fastnorm.isolation import isolated
from hf_fastnorm.modes import ThreadLocalDispatchMode, without_modes
from hf_fastnorm.scope import Scope

SURROUNDINGS = {
    "none": [nullcontext],
    "inference": [torch.inference_mode, partial(torch.autocast, "cpu")],
    "modes": [BaseTorchFunctionMode, partial(torch.device, "cpu"), partial(FlopCounterMode, display=False)],
    "hooks": [torch.autograd.graph.save_on_cpu],
}


def trial_run():
    with without_modes(), isolated(torch.device("cpu")), _flushing(True), ThreadLocalDispatchMode():
        return torch_state()


def interrupt_everywhere(work):
    count = places_in(work)
    assert count > 20
    for place in range(count):
        interrupted_at(place, work)


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_a_trial_run_is_set_apart_and_leaves_nothing(name):
    with ExitStack() as stack:
        for manager in SURROUNDINGS[name]:
            stack.enter_context(manager())
        before, inside = torch_state(), trial_run()
        assert torch_state() == before
        assert inside["gradients"] == (False, False, False) and inside["autocast"] == (False, False)
        assert not inside["function modes"] and len(inside["dispatch modes"]) == 1
        interrupt_everywhere(trial_run)


def test_under_function_transforms():
    def double(x):
        assert trial_run()["transforms"] == 0
        interrupt_everywhere(trial_run)
        return (2 * x).sum()

    assert torch.func.vmap(torch.func.grad(double))(torch.ones(3, 2)).tolist() == [[2, 2]] * 3


def test_a_change_that_fails_is_not_undone():
    undone = []
    with pytest.raises(ZeroDivisionError), Scope() as scope:
        scope.change(tuple, partial(undone.append, "first"))
        scope.take(partial(str, "second"), undone.append)
        scope.change(partial(divmod, 1, 0), partial(undone.append, "third"))
    assert undone == ["second", "first"]


@pytest.mark.parametrize("in_a_cycle", [False, True])
def test_it_is_a_finaliser_that_runs_no_python(in_a_cycle):
    undone, owner = [], [Scope()]
    owner[0].defer(partial(undone.append, "once"))
    if in_a_cycle:
        owner.append(owner)
    holder = [owner]
    del owner
    assert places_in(lambda: (holder.clear(), gc.collect())) == 0
    assert undone == ["once"]
