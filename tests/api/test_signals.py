"""What a signal handler raises reaches the caller, leaves nothing behind, and the next call is right."""

import copy
import os
from functools import partial

import pytest
import torch
from interrupting import interrupted_at, places_in
from support import all_calls, assert_same, small_model, tokens

from hf_fastnorm import patch_model, report

TRIALS = int(os.environ.get("SIGNAL_TRIALS", "8"))


def spread(count, trials=TRIALS):
    return [count * (2 * trial + 1) // (2 * trials) for trial in range(trials)]


@torch.no_grad()
def infer(model, calls=6):
    return [model(tokens(model.device))[0] for _ in range(calls)]


def train(model):
    model.zero_grad()
    ids = tokens(model.device)
    model(ids, labels=ids).loss.backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize(
    ("model_type", "work", "kind"),
    [("bert", infer, TimeoutError), ("llama", infer, KeyboardInterrupt), ("llama", train, RuntimeError)],
)
@pytest.mark.usefixtures("deterministic")
def test_during_the_first_calls(model_type, work, kind, device):
    stock = small_model(model_type, device=device)
    expected = work(stock)
    work(patch_model(copy.deepcopy(stock)))  # later models find its kernels
    for place in spread(places_in(partial(work, patch_model(copy.deepcopy(stock))))):
        model = patch_model(copy.deepcopy(stock))
        with torch.autograd.set_multithreading_enabled(False):  # only this thread runs handlers
            interrupted_at(place, partial(work, model), kind)
        assert_same(work(model), expected)
        assert any(label.startswith(device) for label in all_calls(model)), report(model)


@pytest.mark.parametrize("replay", [False, True])
def test_during_later_calls(replay, device, evaluator):
    stock = small_model("bert", device=device)
    model, expected = patch_model(copy.deepcopy(stock), replay=replay), infer(stock, 1)
    infer(model, 12)
    for place in spread(places_in(once := partial(infer, model, 1)), 5 * TRIALS):
        interrupted_at(place, once)
        assert_same(once(), expected)


def test_during_patching():
    stock = small_model("llama")
    expected = infer(stock, 1)
    patch_model(copy.deepcopy(stock))
    for place in spread(places_in(partial(patch_model, copy.deepcopy(stock)))):
        interrupted_at(place, partial(patch_model, model := copy.deepcopy(stock)))
        assert_same(infer(model, 1), expected)
