"""The benchmark's cases time what they say they do. Speeds are never asserted."""

import re
import sys
from types import SimpleNamespace

import pytest
import torch
from support import small_model, tokens

from hf_fastnorm import patch_model, report
from hf_fastnorm.bench import neighbours, peers, timing, training

NEIGHBOURS = {**neighbours.activations(1 << 15), **neighbours.rotary_embeddings(1 << 16)}


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_neighbours_case_gives_stocks_bits(name, backward, device, monkeypatch, no_grad):
    patched = []
    monkeypatch.setattr(neighbours, "compiled", lambda module: module)  # Inductor takes seconds for each
    monkeypatch.setattr(neighbours, "patch_model", lambda module: patched.append(patch_model(module)) or module)
    case = neighbours.case_of(NEIGHBOURS[name], backward, torch.device(device))
    case.rounds = 1
    assert timing.measure(case)["ours"]["identical"]
    found = report(*patched)
    calls = "".join((found.regions or found.patched).values())
    left_to_torch = name.endswith(("tanh GELU", "exact GELU")) or (backward and re.search("SiLU|GELU", name))
    if device == "cuda" or not left_to_torch:
        assert f"; {device} " in calls and "original code" not in calls
        assert (f"; {device} backward" in calls) == backward


def test_only_the_liger_contender_sees_ligers_globals(monkeypatch, no_grad):
    stock, calls = small_model("llama"), []
    source = sys.modules[type(stock).__module__]
    rotary = source.apply_rotary_pos_emb

    def apply_liger(model):
        source.apply_rotary_pos_emb = lambda *arguments: calls.append("Liger") or rotary(*arguments)

    liger = SimpleNamespace(_apply_liger_kernel_to_instance=apply_liger)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    monkeypatch.setattr(peers, "has_liger", lambda device: True)
    contenders = peers.model_contenders(stock, torch.device("cpu"))
    for name, model in contenders.items():
        calls.clear()
        model(tokens())
        assert len(calls) == (stock.config.num_hidden_layers if name == "Liger" else 0)
    with pytest.raises(IndexError):
        contenders["Liger"](tokens() + stock.config.vocab_size)
    assert source.apply_rotary_pos_emb is rotary


@pytest.mark.parametrize("guess", [0, 3, 5, 9, 42])
@pytest.mark.parametrize("limit", [0, 1, 5, 30])
def test_the_largest_batch_is_found_from_any_guess(limit, guess):
    assert training.largest(lambda batch: batch <= limit, guess) == limit


@pytest.mark.parametrize("lora", [False, True])
def test_a_training_case_has_stocks_loss_and_a_lower_peak(lora, monkeypatch, no_grad):
    pytest.importorskip("peft")
    monkeypatch.setattr(training, "new_model", lambda *_: small_model("llama", hidden_size=32, vocab_size=20000))
    entries = training._training_case("", (1, 128), torch.device("cpu"), lora)
    assert entries["ours"]["identical"] and entries["ours"]["peak_bytes"] < entries["stock"]["peak_bytes"]


def test_the_compiled_peer_keeps_stocks_attention_kernel(monkeypatch, no_grad):
    calls, compile_with = [], torch.compile

    def backend(graph, _):
        calls.extend(node for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend))
    peers.compiled_in_parts(small_model("qwen3"))(tokens(), labels=tokens(), use_cache=False)
    (attention,) = (each for each in calls if "scaled_dot_product" in str(each.target))
    assert attention.kwargs["attn_mask"] is None and attention.kwargs["is_causal"]
    assert any("cross_entropy" in str(each.target) for each in calls)
