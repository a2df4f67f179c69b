"""`patch_model`, `unpatch_model`, `report` and `verify`, and what users do to a model around them."""

import copy
import inspect
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import (
    all_calls,
    assert_on_kernels,
    assert_same,
    randn,
    randomise_norms,
    run_python,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from hf_fastnorm import patch_model, report, unpatch_model, verify
from hf_fastnorm.patching import pickling
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.patching.schema import read_settings

pytestmark = pytest.mark.usefixtures("no_grad")


def snapshot(model):
    return [
        (name, type(module), {key: id(value) for key, value in vars(module).items()})
        for name, module in model.named_modules()
    ]


def assert_same_logits(patched, stock, device="cpu"):
    assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)


def test_parameters_hooks_and_names_are_untouched():
    model, seen = small_model("llama"), []
    model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    parameters, state = list(model.parameters()), model.state_dict()
    names, signature = (
        [type(module).__name__ for module in model.modules()],
        inspect.signature(model.model.layers[0].forward),
    )
    assert patch_model(model) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert {name: value.data_ptr() for name, value in model.state_dict().items()} == {
        name: value.data_ptr() for name, value in state.items()
    }
    assert [type(module).__name__ for module in model.modules()] == names
    assert inspect.signature(model.model.layers[0].forward) == signature
    assert not seen and "hf_fastnorm" in repr(model.model.norm)
    model(tokens())
    assert seen == [1]


def test_only_this_model_changes():
    def transformers_state():
        return (
            dict(vars(modeling_llama)),
            dict(vars(modeling_llama.LlamaRMSNorm)),
            dict(vars(modeling_llama.LlamaDecoderLayer)),
        )

    other, model = small_model("llama"), small_model("llama")
    before, other_before = transformers_state(), snapshot(other)
    patch_model(model)
    assert transformers_state() == before and snapshot(other) == other_before
    assert not report(other).patched


def test_patch_twice_and_unpatch_once():
    model = small_model("llama")
    before = snapshot(model)
    patch_model(patch_model(model), exclude=["*.norm"])(tokens())
    assert list(report(model).skipped) == ["model.norm"]
    assert unpatch_model(model) is model
    assert snapshot(model) == before


def test_exclude_covers_what_is_inside():
    found = report(patch_model(small_model("llama"), exclude=["model.layers.0"]))
    assert set(found.skipped.values()) == {"excluded by the pattern 'model.layers.0'"}
    assert (len(found.skipped), len(found.patched), found.fused) == (2, 3, ["model.layers.1"])


def test_the_environment_can_disable_it(monkeypatch):
    monkeypatch.setenv("HF_FASTNORM_DISABLE", "1")
    model = small_model("llama")
    before = snapshot(model)
    assert snapshot(patch_model(model)) == before


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"numerics": "fast"}, ValueError, "numerics must be one of"),
        ({"backend": "metal"}, ValueError, "backend must be one of"),
        ({"backend": "cuda"}, RuntimeError, "the cuda back end cannot run"),
        ({"fuse_residual": "no"}, TypeError, "fuse_residual must be"),
        ({"hub_kernels": True}, ValueError, "hub_kernels must be one of"),
        ({"exclude": [3]}, TypeError, "exclude must hold"),
        ({"exclude": None}, TypeError, "exclude must hold"),
    ],
)
def test_a_wrong_argument_leaves_the_model_as_it_was(options, error, words):
    for model in (small_model("llama"), patch_model(small_model("llama"))):
        before = snapshot(model)
        with pytest.raises(error, match=words):
            patch_model(model, **options)
        assert snapshot(model) == before


@pytest.mark.parametrize("function", [patch_model, unpatch_model, report, verify])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module, not str"):
        function("gpt2")


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_stay_patched(duplicate):
    stock, patched = with_patched_copy(small_model("llama"), exclude=["*.norm"])
    twin = duplicate(patched)
    assert_same_logits(twin, stock)
    assert_on_kernels(twin, "cpu")
    assert (report(twin).fused, report(twin).skipped) == (report(patched).fused, report(patched).skipped)
    assert not all_calls(patched)
    assert [type(module) for module in unpatch_model(twin).modules()] == [type(module) for module in stock.modules()]
    assert report(patched).patched


def test_a_stored_pickle_of_format_1_opens():
    """Never write this file again: it stands for what users have stored."""
    model = pickle.loads((Path(__file__).parents[1] / "stored" / "patched_model_format_1.pkl").read_bytes())
    assert verify(model, randn(2, 3, 8)).max_abs_diff < 1e-5
    assert report(model).fused == ["0"] and list(report(model).skipped) == ["1"]
    assert report(model).patched["0.norm1"] == "LayerNorm, batch_invariant; cpu with add x1"


def test_a_stored_pickle_of_format_2_opens():
    """Never write this file again: it stands for what users have stored."""
    model = pickle.loads((Path(__file__).parents[1] / "stored" / "patched_model_format_2.pkl").read_bytes())
    assert verify(model, randn(2, 3, 8, dtype=torch.bfloat16)).identical
    found = report(model)
    assert found.fused == ["0", "1"] and list(found.skipped) == ["2"]
    assert found.patched["1.norm"] == "LayerNorm, batch_invariant; cpu with add x1"
    assert found.regions == {"1": "rotary embedding; cpu x1. gated activation; cpu x1"}


def test_a_stored_pickle_of_format_3_opens():
    """Never write this file again: it stands for what users have stored."""
    model = pickle.loads((Path(__file__).parents[1] / "stored" / "patched_model_format_3.pkl").read_bytes())
    settings = patch_of(model[1]).settings
    assert settings.replay is True and settings.options.strict and settings.takes_hub_functions
    assert verify(model, randn(2, 3, 8, dtype=torch.bfloat16)).identical
    found = report(model)
    assert found.fused == ["0", "1"] and list(found.skipped) == ["2"]
    assert found.patched["1.norm"] == "LayerNorm, batch_invariant; cpu with add x1"
    assert found.regions == {"1": "rotary embedding; cpu x1. gated activation; cpu x1"}


@pytest.mark.parametrize("replay", [True, "auto", False])
def test_a_pickle_holds_every_setting_in_plain_types(replay):
    model = patch_model(small_model("qwen3"), numerics="batch_invariant", backend="cpu", strict=True, replay=replay)
    for module, twin in zip(model.modules(), pickle.loads(pickle.dumps(model)).modules(), strict=True):
        if patch := patch_of(module):
            assert patch_of(twin).settings[:5] == patch.settings[:5]
            _, (_, _, stored), _ = module.__reduce_ex__(4)
            assert json.loads(json.dumps(stored)) == stored


@pytest.mark.parametrize(
    ("stored", "replay"), [({}, False), ({"stack": [False, []]}, "auto"), ({"stack": [True, []]}, True)]
)
def test_format_2_gives_the_replay_option(stored, replay):
    assert read_settings(2, {"role": "block", **stored}).replay == replay


def test_a_pickle_from_a_newer_release_says_so():
    with pytest.raises(ValueError, match="newer hf_fastnorm"):
        pickling.rebuild(pickling.FORMAT + 1, nn.LayerNorm, {})


def test_a_saved_model_loads_without_this_package(tmp_path):
    model = patch_model(small_model("llama"))
    model.save_pretrained(tmp_path)
    torch.save((tokens(), model(tokens()).logits), tmp_path / "expected.pt")
    run_python(
        f"""
        import sys, torch, transformers
        sys.modules["hf_fastnorm"] = None
        torch.set_num_threads({torch.get_num_threads()})
        tokens, logits = torch.load(sys.argv[1] + "/expected.pt")
        assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])(tokens).logits, logits)
        """,
        tmp_path,
    )


def test_casts_moves_and_loads_after_patching(device):
    stock, patched = with_patched_copy(small_model("llama"))
    other = small_model("llama").state_dict()
    for change in (
        lambda model: None,
        lambda model: model.load_state_dict(other),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.load_state_dict(copy.deepcopy(other), assign=True),
        lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
        lambda model: setattr(model.model.norm.weight, "data", model.model.norm.weight.flip(0)),
    ):
        change(stock), change(patched)
        assert_same_logits(patched.to(device), stock.to(device), device)
    assert_on_kernels(patched, device)
    for model in (stock, patched):
        torch.nn.utils.parametrize.register_parametrization(model.model.norm, "weight", nn.Tanh())
    assert_same_logits(patched, stock, device)
    assert "parametrized" in report(patched).patched["model.norm"]


def test_a_model_patched_on_the_meta_device():
    config = AutoConfig.for_model("llama", num_hidden_layers=32, hidden_size=4096)
    with torch.device("meta"):
        model = patch_model(AutoModelForCausalLM.from_config(config))
    assert (len(report(model).patched), len(report(model).fused)) == (65, 32)
    assert model.model.norm(torch.empty(2, 4096, device="meta")).is_meta


def test_a_shared_module():
    norm = randomise_norms(nn.LayerNorm(64))
    model = patch_model(nn.Sequential(norm, nn.Tanh(), norm))
    assert verify(model, randn(3, 64)).identical and all_calls(model) == {"cpu": 2}
    assert not report(patch_model(model, exclude=["2"])).patched


def test_a_foreign_forward_is_left_alone():
    norm = nn.LayerNorm(64)
    norm.forward = torch.tanh
    assert "replaced its `forward`" in report(patch_model(norm)).skipped[""]
    assert norm.forward is torch.tanh


def test_what_no_kernel_covers_runs_the_original_and_says_why():
    class Subclass(torch.Tensor):
        pass

    stock, patched = with_patched_copy(randomise_norms(modeling_llama.LlamaRMSNorm(64)))
    x = randn(3, 64)
    for given in (x, x.double(), x.as_subclass(Subclass), x[:0], x[:, :1]):
        assert_same(patched(given), stock(given))
    with FlopCounterMode(display=False):
        assert_same(patched(x), stock(x))
    text = report(patched).patched[""]
    for words in ("cpu x2", "float64", "Subclass, not a plain tensor", "no rows", "torch mode"):
        assert words in text


def test_errors_are_torchs_own():
    stock, patched = with_patched_copy(nn.LayerNorm(64))
    for bad in (randn(3, 65), randn(3, 64).long(), randn(3, 64).double(), "text"):
        with pytest.raises(Exception) as expected:
            stock(bad)
        with pytest.raises(expected.type) as actual:
            patched(bad)
        assert str(actual.value) == str(expected.value)


def test_inference_mode_and_a_default_device(device):
    stock, patched = with_patched_copy(small_model("gemma3_text", device=device, hidden_size=136))
    with torch.inference_mode(), torch.device(device):
        assert_same_logits(patched, stock, device)
    assert_on_kernels(patched, device)


def test_eight_threads_on_one_model(device):
    stock, patched = with_patched_copy(
        randomise_norms(nn.Sequential(modeling_llama.LlamaRMSNorm(208), nn.LayerNorm(208))).to(device)
    )
    inputs = [randn(1 + index % 5 * 100, 208, device=device) for index in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(torch.no_grad()(patched), inputs)), [stock(x) for x in inputs])
    assert_on_kernels(patched, device)
