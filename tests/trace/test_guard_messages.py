"""A guard prints its checks, tells which one failed, and lets a signal handler's error through."""

import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from hf_fastnorm.trace.guard import MISSING, Check, Guard, GuardStep, Read


def norm_guard():
    steps = [
        GuardStep(Read.ATTRIBUTE, 1, "options"),
        GuardStep(Read.ITEM, 3, "eps"),
        GuardStep(Check.SAME, 4, 1e-6),
        GuardStep(Read.ATTRIBUTE, 1, "hook"),
        GuardStep(Check.IS, 5, MISSING),
        GuardStep(Check.TYPE_IS, 2, torch.Tensor),
        GuardStep(Check.IS_NOT_SLOT, 2, 1),
        GuardStep(Read.ASK, 0, torch.get_default_dtype),
        GuardStep(Check.IS, 6, torch.float32),
    ]
    return Guard(steps, 1, ["x"], [2])


def test_it_prints_its_checks():
    assert str(norm_guard()).splitlines() == [
        "args[0].options['eps'] == 1e-06",
        "args[0].hook is MISSING",
        "type(x) is Tensor",
        "x is not args[0]",
        "get_default_dtype() is torch.float32",
    ]


@pytest.mark.parametrize(
    ("attributes", "keyword", "failure"),
    [
        ({}, "x", None),
        ({"options": {"eps": 0.1}}, "x", "args[0].options['eps'] == 1e-06  (met 0.1)"),
        ({"options": None}, "x", "args[0].options['eps']  (met None)"),
        ({"hook": torch.ones(2)}, "x", "args[0].hook is MISSING  (met <Tensor>)"),
        ({}, "y", "len(args) == 1 and tuple(kwargs) == ('x',)"),
    ],
)
def test_it_tells_which_step_failed(attributes, keyword, failure, evaluator):
    call = None, (SimpleNamespace(**{"options": {"eps": 1e-6}, **attributes}),), {keyword: torch.ones(1)}
    assert norm_guard().failure(*call) == failure
    assert (norm_guard().operands(*call) is None) == (failure is not None)


@pytest.mark.parametrize(
    "ring", [partial(signal.raise_signal, signal.SIGUSR1), lambda: signal.raise_signal(signal.SIGUSR1)]
)
def test_only_a_steps_own_error_makes_it_fail(ring, evaluator):
    def handler(number, frame):
        raise TimeoutError

    def asking(question):
        return Guard([GuardStep(Read.ASK, 0, question)], 0, [], []).remembering(())(None, (), {})

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        assert asking(lambda: 1 / 0) is None
        with pytest.raises(TimeoutError):
            asking(ring)
    finally:
        signal.signal(signal.SIGUSR1, before)
