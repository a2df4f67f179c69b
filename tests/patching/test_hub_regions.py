"""Hub kernels on rotary functions and activations, through the real `kernels` library and local fakes."""

import copy
import pickle

import pytest
import torch
from regions import BF16, kernel_calls
from support import assert_same, tokens
from test_hub_kernels import SWITCHES, Rotary, SiLU, load, logits  # noqa: F401
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm import patch_model, report, unpatch_model, verify

LAYERS = 2
MODES = [("INFERENCE", "TRAINING"), ("INFERENCE",), ("TRAINING",)]


@pytest.fixture
def load_both(load):  # noqa: F811
    return lambda **options: load({"SiLU": SiLU, "rotary_pos_emb": Rotary}, dtype=BF16, **options)


def served(model, device):
    return [kernel_calls(model, kind, device)[0] for kind in ("rotary", "activation")]


def assert_runs_our_kernels(model, own, device="cpu"):
    before = served(model, device)
    assert_same(logits(model, device), logits(own, device))
    assert served(model, device) == [count + LAYERS for count in before]


def test_they_are_taken_over(load_both, device):
    own, model = load_both(device=device)
    assert not torch.equal(logits(model, device), logits(own, device))
    assert_runs_our_kernels(patch_model(model), own, device)
    found = report(model)
    del found.regions[""]  # the loss
    assert not found.hub_kernels and len(found.regions) == 2 * LAYERS
    assert all("in place of a Hub kernel" in text for text in found.regions.values()), found.regions


def test_a_call_that_no_kernel_serves_has_the_models_own_bits(load_both):
    own, model = load_both()
    patch_model(model)
    with FlopCounterMode(display=False):
        assert_same(logits(model), logits(own))
    assert served(model, "cpu") == [0, 0]


@pytest.mark.parametrize("modes", MODES)
def test_the_take_over_survives_every_switch(load_both, modes):
    own, model = load_both(modes=modes)
    patch_model(model)
    for switch in SWITCHES:
        switch(model)
        assert_runs_our_kernels(model, own)


@pytest.mark.parametrize("modes", MODES)
def test_unpatching_gives_back_what_would_be_there(load_both, modes):
    _, untouched = load_both(modes=modes)
    model = copy.deepcopy(untouched)
    for switch in (lambda model: None, *SWITCHES):
        patch_model(model)
        switch(model), switch(untouched)
        assert_same(logits(unpatch_model(model)), logits(untouched))
        assert report(model).hub_kernels == report(untouched).hub_kernels


def test_keep_gives_way_for_as_long_as_there_is_a_hub_kernel(load_both):
    own, model = load_both(modes=["INFERENCE"])
    with_hub_kernels = logits(model)
    patch_model(model, hub_kernels="keep")
    for _ in range(2):
        assert_same(logits(model.eval()), with_hub_kernels)
        assert len(report(model).hub_kernels) == 2 * LAYERS
        assert_runs_our_kernels(model.train(), own)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"fuse": ["norm", "rotary"]}, "SiLU"),
        ({"fuse": ["norm", "activation"]}, "rotary_pos_emb"),
        ({"exclude": ["*.act_fn"]}, "SiLU"),
        ({"exclude": ["*.self_attn"]}, "rotary_pos_emb"),
    ],
)
def test_what_is_not_patched_keeps_its_hub_kernel(load_both, load, options, kept):  # noqa: F811
    _, expected = load({kept: {"SiLU": SiLU, "rotary_pos_emb": Rotary}[kept]}, dtype=BF16)
    torch.manual_seed(0)
    _, model = load_both()
    patch_model(model, **options).train().eval()
    assert [*report(model).hub_kernels.values()] == [kept] * LAYERS
    assert_same(logits(model), logits(expected))


def test_another_model_of_the_class_keeps_its_own(load_both):
    own, other = load_both()
    with_hub_kernels = logits(other)
    assert_runs_our_kernels(patch_model(copy.deepcopy(other)), own)
    assert_same(logits(other), with_hub_kernels)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_go_on_as_the_original_does(load_both, duplicate):
    own, model = load_both()
    with_hub_kernels = logits(model)
    twin = duplicate(patch_model(model))
    assert_runs_our_kernels(twin, own)
    assert_runs_our_kernels(twin.train().eval(), own)
    assert_same(logits(unpatch_model(twin)), with_hub_kernels)
    assert_runs_our_kernels(model, own)
    assert_same(logits(unpatch_model(model)), with_hub_kernels)


def test_verify_compares_with_the_models_own_code(load_both):
    own, model = load_both()
    with_hub_kernels = logits(model)
    assert verify(model, tokens()).identical
    assert_same(logits(model), with_hub_kernels)
    assert verify(patch_model(model), tokens()).identical
    assert_runs_our_kernels(model, own)
