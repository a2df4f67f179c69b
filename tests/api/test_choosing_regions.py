"""`fuse=` and `exclude=` choose the regions, and `report` shows each of them."""

import pytest
import torch
from regions import BF16, kernel_calls
from support import assert_same, small_model, tokens, with_patched_copy

from hf_fastnorm import patch_model, report, unpatch_model


def kinds_that_ran(model):
    with torch.no_grad():
        model(tokens())
    return {kind for kind in ("norm", "rotary", "activation") if kernel_calls(model, kind, "cpu")[0]}


@pytest.mark.parametrize("fuse", [(), "norm", ["rotary"], {"activation"}, ("norm", "activation", "norm")])
def test_fuse_picks_the_kinds(fuse, no_grad):
    original, patched = with_patched_copy(small_model("qwen3", BF16, num_hidden_layers=1))
    patch_model(patched, fuse=fuse)
    assert kinds_that_ran(patched) == ({fuse} if isinstance(fuse, str) else {*fuse})
    assert_same(patched(tokens()).logits, original(tokens()).logits)


@pytest.mark.parametrize(
    ("fuse", "error"),
    [("rope", ValueError), (["norm", "Rotary"], ValueError), ("", ValueError), (None, TypeError), (True, TypeError)],
)
def test_a_bad_fuse_changes_nothing(fuse, error):
    model = patch_model(small_model("llama", BF16, num_hidden_layers=1), fuse="rotary")
    with pytest.raises(error, match=r"fuse must hold some of .*rotary"):
        patch_model(model, fuse=fuse)
    assert kinds_that_ran(model) == {"rotary"}


@pytest.mark.parametrize(
    ("pattern", "left"), [("*.self_attn", "rotary"), ("*.mlp", "activation"), ("*.act_fn", "activation")]
)
def test_exclude(pattern, left):
    model = patch_model(small_model("llama", BF16, num_hidden_layers=1), exclude=[pattern])
    assert kinds_that_ran(model) == {"norm", "rotary", "activation"} - {left}


def test_report(no_grad):
    model = patch_model(small_model("llama", BF16))
    assert report(model).regions["model.layers.0.mlp"] == "gated activation; not called yet"
    model(tokens())
    model.model.layers[1].mlp.act_fn.register_forward_hook(lambda *_: None)
    model(tokens())
    found = report(model)
    assert len(found.regions) == 5
    assert found.regions["model.layers.0.self_attn"] == "rotary embedding; cpu x2"
    assert found.regions["model.layers.0.mlp"] == "gated activation; cpu x2"
    assert found.regions["model.layers.1.mlp"].startswith("gated activation; cpu x1; original code: ")
    assert "hook" in found.regions["model.layers.1.mlp"]
    assert "2 with a rotary embedding, 2 with an activation" in str(found)
    assert not report(unpatch_model(model)).regions
