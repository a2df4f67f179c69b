"""`report`, as a table and as a dict."""

import gc
import json
import weakref

import pytest
import torch
from support import randn, small_model, tokens
from torch import nn

from hf_fastnorm import patch_model, report, verify
from hf_fastnorm.patching.report import Draft


def summary(model):
    return str(report(model)).partition("\n\n")[0].splitlines()


def test_the_report_is_a_short_table(no_grad):
    model = patch_model(small_model("llama", torch.bfloat16, num_hidden_layers=12), exclude=["*.norm"])
    assert "RMSNorm (llama): not called yet" in str(report(model))
    assert summary(model)[::2] == ["hf_fastnorm has seen no call yet.", "Replay: no layer has been called yet"]
    model(tokens())
    lines = [" ".join(line.split()) for line in str(report(model)).splitlines()]
    assert lines == [
        "hf_fastnorm sped up 100% of the patched calls with kernels, and 0% of the layers' calls with replay.",
        "-> Keep calling the model: replay starts after a few calls.",
        "Calls: 48 on kernels, 0 on the original code",
        "Replay: 0 of 12 layer calls ran without their Python. Main obstacle: such a call had not come often enough",
        "",
        "24 norms patched, 1 skipped, 12 modules with a fused add, 12 with a rotary embedding, 12 with an activation:",
        "(the model) 1 cross-entropy: not called yet",
        "model.layers.*.self_attn 12 rotary embedding: 12 calls on cpu kernels",
        "model.layers.*.mlp 12 gated activation: 12 calls on cpu kernels",
        "model.layers.*.input_layernorm 12 RMSNorm (llama): 12 calls on cpu kernels",
        "model.layers.*.post_attention_layernorm 12 RMSNorm (llama): 12 calls on cpu kernels with add",
        "model.layers.* 12 replay: 12 calls not replayed, since such a call had not come often",
        "enough",
        "model.norm 1 skipped: excluded by the pattern '*.norm'",
    ]
    page = report(model)._repr_html_()
    assert page.count("<tr>") == 8 and page.index("sped up 100%") < page.index("<table>")


def test_there_is_no_advice_where_most_calls_are_sped_up(no_grad):
    model = patch_model(small_model("llama", torch.bfloat16))
    for _ in range(10):
        model(tokens())
    assert summary(model) == [
        "hf_fastnorm sped up 100% of the patched calls with kernels, and 70% of the layers' calls with replay.",
        "Calls: 90 on kernels, 0 on the original code",
        "Replay: 14 of 20 layer calls ran without their Python",
    ]


@pytest.mark.parametrize(
    ("prepare", "gradients", "words"),
    [
        (patch_model, True, ["torch.no_grad()"]),
        (lambda model: patch_model(model).double(), True, ["torch.no_grad()", "Use float32"]),
        (lambda model: patch_model(model).train(), False, ["model.eval()"]),
        (lambda model: patch_model(model, exclude="*.output"), False, ["fuse="]),
        (lambda model: patch_model(model, replay=False), False, []),
    ],
)
def test_a_small_share_comes_with_what_to_do(prepare, gradients, words):
    model = prepare(small_model("bert"))
    with torch.set_grad_enabled(gradients):
        for _ in range(20):
            model(tokens())
    _, *advice, _, replay = summary(model)
    assert len(advice) == len(words) and all(map(str.__contains__, advice, words)) and replay.startswith("Replay: ")


def test_a_share_says_which_layers_it_leaves_out(no_grad):
    model = patch_model(small_model("llama"), exclude="*.0.mlp")
    model(tokens())
    assert summary(model)[0].endswith("with replay (not counting 1 of 2 layers).")


@pytest.mark.parametrize(("model_type", "mode"), [("llama", False), ("gpt2", True)])
@pytest.mark.parametrize("passes_labels", [False, True])
def test_training_is_told_of_a_loss_that_it_never_calls_and_not_to_drop_gradients(passes_labels, model_type, mode):
    model = patch_model(small_model(model_type, torch.bfloat16)).train(mode)
    (model(tokens(), labels=tokens()).loss if passes_labels else model(tokens()).logits.sum()).backward()
    text = "\n".join(summary(model))
    assert ("the trainer computes its own" in text) != passes_labels
    assert "no_grad" not in text and "Replay: 0 of 2 layer calls" in text


def test_it_says_when_nothing_is_patched(monkeypatch):
    assert str(report(nn.LayerNorm(8))) == (
        "hf_fastnorm: nothing in this model is patched. If you have not yet, call patch_model(model)."
    )
    monkeypatch.setenv("HF_FASTNORM_DISABLE", "1")
    assert str(report(patch_model(nn.LayerNorm(8)))).endswith("patched, since HF_FASTNORM_DISABLE is set")


def test_the_dict_counts_each_call_once(no_grad):
    model = patch_model(small_model("qwen3", torch.bfloat16, num_hidden_layers=1), exclude="model.norm")
    model(tokens())
    model.model.layers[0].input_layernorm(randn(0, 192))
    found = report(model).to_dict()
    assert json.loads(json.dumps(found)) == found
    # Two norms, the activation, and the rotation with the two norms before it.
    assert (found["kernel_calls"], found["backends"]) == (4, {"cpu": 4})
    assert found["fallbacks"] == {"the input has no rows": 1} and list(found["skipped"]) == ["model.norm"]
    assert found["fused"] == ["model.layers.0"] and not found["bypassed_by_compile"]
    q_norm = {"module": "model.layers.0.self_attn.q_norm", "kind": "norm", "description": "RMSNorm (llama)"}
    assert {**q_norm, "calls": {"cpu with rotary": 1}} in found["regions"]


def test_a_draft_outlives_its_model(no_grad):
    model = patch_model(small_model("llama", torch.bfloat16))
    draft, weight = Draft(model), weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    model(tokens())
    expected = report(model).to_dict()
    del model
    gc.collect()
    assert weight() is None and draft.finish().to_dict() == expected and expected["kernel_calls"] == 9


def test_the_report_says_when_compiling_has_bypassed_the_patch(no_grad):
    torch.compiler.reset()
    model, other, untouched = (patch_model(nn.Sequential(nn.LayerNorm(8))) for _ in range(3))
    compiled = torch.compile(model, backend="eager")
    assert not report(model).to_dict()["bypassed_by_compile"]
    compiled(randn(2, 8))
    other.compile(backend="eager")
    for each in (model, compiled, other):
        assert "torch.compile has bypassed the patch" in str(report(each))
    assert "no kernel ran: torch.compile has bypassed" in str(verify(compiled, randn(2, 8)))
    assert not report(untouched).to_dict()["bypassed_by_compile"]
