"""What regions share keeps no class or weight alive, and tensors go as they do in stock."""

import gc
import sys
import weakref
from collections import Counter

import torch
from regions import BF16, WIDTH, Gated, rotary_inputs, rotating
from support import all_calls, randn
from torch import nn

from hf_fastnorm import patch_model
from hf_fastnorm.runtime.planner import Options
from hf_fastnorm.runtime.region import Region


def test_a_class_that_holds_its_region_is_freed(no_grad):
    """Torch makes such a class for each parametrised module."""
    cls = type("Holder", (), {})
    cls.region = Region((cls,), Options(), calls := Counter())
    cls.region.call(nn.functional.layer_norm, (randn(3, 8), (8,)), {})
    assert calls == {"cpu": 1}
    alive = weakref.ref(cls)
    del cls
    gc.collect()
    assert alive() is None


def test_an_activations_class_goes_while_a_like_model_lives(no_grad):
    x, mlps = randn(2, 9, WIDTH, dtype=BF16), [patch_model(Gated()) for _ in range(2)]
    mlps[1].act_fn = type("Own", (nn.ReLU,), {})()
    for mlp in mlps:
        mlp(x, x + 1)
        assert all_calls(mlp, "activation") == {"cpu": 1}
    alive = weakref.ref(type(mlps.pop().act_fn))
    del mlp
    gc.collect(), gc.collect()
    assert alive() is None


def test_no_python_runs_when_an_input_dies():
    """A signal's error that is raised in a weak reference's callback is lost."""
    patched, (q, *others) = rotating()[1], rotary_inputs()
    made, frames = [q.requires_grad_() * 2], []
    results = patched(*made, *others)
    assert weakref.getweakrefcount(made[0]) == 1
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code))
    made.clear()
    sys.setprofile(None)
    assert not frames and results[0].requires_grad


def test_a_leaf_can_be_swapped_while_a_graph_lives():
    patched, (q, *others) = rotating()[1], rotary_inputs()
    results = patched(q := q.detach().requires_grad_(), *others)
    assert all_calls(patched, "rotary") == {"cpu": 1} and results[0].requires_grad
    torch.utils.swap_tensors(q, torch.zeros_like(q))
    assert not q.any()
