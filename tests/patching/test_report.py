"""`report`, as a table and as a dict."""

import gc
import json
import weakref

import torch
from support import randn, small_model, tokens
from torch import nn

from hf_fastnorm import patch_model, report, verify
from hf_fastnorm.patching.report import Draft


def test_the_report_is_a_short_table(no_grad):
    model = patch_model(small_model("llama", torch.bfloat16, num_hidden_layers=12), exclude=["*.norm"])
    assert "RMSNorm (llama); not called yet" in str(report(model))
    model(tokens())
    lines = [" ".join(line.split()) for line in str(report(model)).splitlines()]
    assert lines == [
        "hf_fastnorm: 24 norms patched, 1 skipped, 12 modules with a fused add, 12 with a rotary embedding, "
        "12 with an activation, and the loss",
        "(the model) 1 cross-entropy; not called yet",
        "model.layers.*.self_attn 12 rotary embedding; cpu x12",
        "model.layers.*.mlp 12 gated activation; cpu x12",
        "model.layers.*.input_layernorm 12 RMSNorm (llama); cpu x12",
        "model.layers.*.post_attention_layernorm 12 RMSNorm (llama); cpu with add x12",
        "model.layers.* 12 replay; not replayed: such a call had not come often enough x12",
        "model.layers.* 12 residual add fused",
        "model.norm 1 skipped: excluded by the pattern '*.norm'",
        "Calls: 48 on kernels, 0 on the original code",
    ]
    assert report(model)._repr_html_().count("<tr>") == 9


def test_it_says_when_nothing_is_patched(monkeypatch):
    assert str(report(nn.LayerNorm(8))) == "hf_fastnorm: nothing in this model is patched"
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
