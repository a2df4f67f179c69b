"""`strict=True`, and the warning for an `exclude` pattern that matches nothing."""

import pickle

import pytest
import torch
from support import assert_same, randn, small_model, tokens, with_patched_copy
from torch import nn

from hf_fastnorm import patch_model, report


def test_strict_changes_nothing_where_kernels_run(device, no_grad):
    stock, strict = with_patched_copy(small_model("qwen3", torch.bfloat16, device), strict=True)
    strict.model.layers[0].post_attention_layernorm.register_forward_hook(lambda *_: None)  # only undoes a fusion
    assert_same(strict(tokens(device)).logits, stock(tokens(device)).logits)
    assert report(strict).to_dict()["kernel_calls"] == 9


@pytest.mark.parametrize(("x", "cause"), [(randn(2, 8).double(), "float64"), (randn(0, 8), "no rows")])
def test_strict_raises_at_every_fallback_and_names_the_cause(x, cause):
    lenient, strict = (patch_model(nn.LayerNorm(8, dtype=x.dtype), strict=each) for each in (False, True))
    for model in (strict, strict, pickle.loads(pickle.dumps(strict))):  # the second call finds a plan
        assert lenient(x).shape == x.shape
        with pytest.raises(RuntimeError, match=f"the norm LayerNorm would .* strict=True forbids: .*{cause}"):
            model(x)


def test_strict_covers_the_regions_inside_a_block():
    model = patch_model(small_model("llama").double(), fuse="rotary", strict=True)
    with pytest.raises(RuntimeError, match=r"rotary region in LlamaAttention would .* forbids: .*float64"):
        model(tokens())
    with pytest.raises(TypeError, match="strict must be True or False"):
        patch_model(model, strict="no")


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [
        ("input_layernorm", "model.layers.*.input_layernorm"),
        ("*.self_atn", "model.layers.*.self_attn"),
        ("layers.1", "model.layers.1"),
    ],
)
def test_a_pattern_that_matches_nothing_warns_with_the_nearest_names(pattern, nearest):
    model = small_model("llama")
    with pytest.raises(UserWarning):  # the tests make errors of our warnings
        patch_model(model, exclude=pattern)
    assert not report(model).patched
    with pytest.warns(UserWarning) as caught:
        patch_model(model, exclude=[pattern, "model.norm"])
    (warning,) = caught
    assert f"{pattern!r} matches no module. The nearest names are {nearest!r}" in str(warning.message)
    assert warning.filename == __file__ and len(report(model).patched) == 4
