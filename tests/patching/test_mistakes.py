"""The slips of a first hour get an error that names them."""

import pytest
import transformers
from support import small_model, tokens
from torch import nn

from hf_fastnorm import compare, patch_model, report, unpatch_model, verify

INPUTS = transformers.BatchEncoding({"input_ids": tokens()})


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        (lambda model: verify(model, INPUTS), r"unpack them: verify\(model, \*\*inputs\)"),
        (lambda model: verify(model), "needs the model's inputs"),
        (lambda model: verify(model, "some text"), "not text"),
        (lambda model: verify(model, text=["some text"]), "not text"),
        (lambda model: verify(model, input_ids=[3, 4]), 'not list: tokenise with return_tensors="pt"'),
        (lambda model: verify(model, tokens().numpy()), "not ndarray"),
        (lambda model: verify(model, tokens()[0]), "no batch dimension"),
        (lambda model: verify(model, small_model("bert")), "takes one model"),
        (lambda model: verify(model, lambda model: model(**INPUTS)), "use compare"),
        (lambda model: verify(model, **INPUTS, timed=True), "verify does not time"),
        (lambda model: verify(INPUTS, model), "the model comes first"),
        (lambda model: compare(model, INPUTS), "function that takes the model, not BatchEncoding"),
        (lambda model: compare(model, small_model("bert")), "takes one model"),
        (lambda model: compare(model, lambda: model(**INPUTS)), "as its only argument"),
        (lambda model: compare(model, model.forward), "not one of its methods"),
        (lambda model: compare(model, lambda model: model(INPUTS)), "passed a BatchEncoding where a tensor belongs"),
        (lambda model: compare(model, lambda model: model(**INPUTS), timed=5), "timed must be True or False"),
        (lambda model: patch_model("org/name"), r"load it first, .*'org/name'"),
        (lambda model: patch_model(type(model)), "not the class BertModel"),
        (lambda model: report(model.forward), "pass the model itself"),
        (lambda model: unpatch_model((model, model)), "one model at a time"),
    ],
)
def test_a_slip_is_named_and_changes_nothing(slip, words):
    model = small_model("bert")
    with pytest.raises(TypeError, match=words):
        slip(model)
    assert not report(model).patched


def test_other_errors_stay_the_models_own():
    with pytest.raises(IndexError):
        verify(small_model("bert"), tokens() + 10**6)
    with pytest.raises(AttributeError, match="missing"):
        compare(small_model("bert"), lambda model: model.missing)


def test_a_model_may_take_a_dict():
    class Features(nn.Sequential):
        def forward(self, features):
            return super().forward(features["tokens"])

    model = Features(nn.Embedding(1000, 8), nn.LayerNorm(8))
    assert verify(model, {"tokens": tokens()}).kernel_calls
    with pytest.raises(KeyError):
        verify(model, {"words": tokens()})


def test_a_speedup_needs_timing():
    with pytest.raises(AttributeError, match="timed=True"):
        _ = verify(small_model("bert"), **INPUTS).speedup
