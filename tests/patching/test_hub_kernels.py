"""Transformers' Hub kernels, through the real `kernels` library. Local layers stand in for the downloaded ones."""

import copy
import pickle
from types import MethodType

import pytest
import torch
import transformers
from packaging.version import Version
from support import all_calls, assert_on_kernels, assert_same, small_model, tokens
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from hf_fastnorm import patch_model, report, unpatch_model, verify
from hf_fastnorm.patching import hub

if Version(transformers.__version__) < Version("5.27"):
    pytest.skip("Hub kernels are on by default from Transformers 5.27", allow_module_level=True)
kernels = pytest.importorskip("kernels")

NORMS = 5


# Their bits are clearly not PyTorch's.
class RMSNorm(nn.Module):
    def forward(self, hidden_states):
        return LlamaRMSNorm.forward(self, hidden_states) * 1.01


class SiLU(nn.Module):
    def forward(self, input):
        return nn.functional.silu(input) * 1.01


class Rotary(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


class Repository:
    def __init__(self, layer):
        self.layer = layer

    def load(self):
        return self.layer


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a model without Hub kernels, and the same one from `from_pretrained`, with these."""

    def load(layers=None, modes=("INFERENCE", "TRAINING"), device="cpu", dtype=torch.float32, **options):
        mapping = {
            name: {device: {getattr(kernels.Mode, mode): Repository(layer) for mode in modes}}
            for name, layer in (layers or {"RMSNorm": RMSNorm}).items()
        }
        monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel_mapping_transformers", lambda: mapping)
        small_model("llama", dtype).save_pretrained(tmp_path)
        own = AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False, device_map=device)
        return own, AutoModelForCausalLM.from_pretrained(tmp_path, **{"device_map": device, **options})

    with kernels.use_kernel_mapping({}, inherit_mapping=False):
        yield load


def logits(model, device="cpu"):
    with torch.no_grad():
        return model(tokens(device)).logits


def assert_runs_our_kernels(model, own):
    before = all_calls(model)
    assert_same(logits(model), logits(own))
    served = all_calls(model) - before
    assert served["cpu"] + served["cpu with add"] == NORMS, served


SWITCHES = [
    lambda model: model.train(),
    lambda model: model.eval(),
    lambda model: model.reset_kernels(),
    lambda model: model.set_use_kernels(True),
    lambda model: setattr(model, "use_kernels", False),
    lambda model: setattr(model, "use_kernels", True),
]


def test_a_loaded_model_generates_trains_and_generates_again(load, device):
    own, model = load(device=device, dtype=torch.bfloat16)
    assert not torch.equal(logits(model, device), logits(own, device))
    patch_model(model)

    def generated(model):
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        return model.eval().generate(tokens(device), do_sample=False, **options).logits

    def gradients(model):
        loss = model.train()(tokens(device), labels=tokens(device)).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):  # the others' gradients do not repeat on a GPU
        for work in (generated, gradients, generated):
            assert_same(work(model), work(own))
    passes = 6 + 1 + 6
    assert all_calls(model) == {device: 3 * passes, f"{device} with add": 2 * passes, f"{device} backward": NORMS}
    verdict = verify(model, tokens(device))
    assert verdict.identical and "not the model as loaded" in str(verdict)


@pytest.mark.parametrize("modes", [("INFERENCE", "TRAINING"), ("INFERENCE",), ("TRAINING",)])
@pytest.mark.parametrize("part", ["", "model"])
def test_the_patch_survives_every_switch(load, modes, part):
    own, model = load(modes=modes)
    patch_model(model.get_submodule(part))
    for switch in SWITCHES:
        switch(model)
        assert_runs_our_kernels(model, own)
    kernels.kernelize(model, mode=kernels.Mode.INFERENCE)
    assert_runs_our_kernels(model, own)


def test_the_patch_survives_with_offload(load, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head", "model.layers.0"], "cpu")
    places |= {"model.layers.1": "disk", "model.norm": "disk"}
    own, model = load(device_map=places, offload_folder=tmp_path / "offload")
    with_hub_kernels = logits(model)
    assert not torch.equal(with_hub_kernels, logits(own))
    assert_runs_our_kernels(patch_model(model), own)
    for switch in SWITCHES:
        switch(model)
        assert_runs_our_kernels(model, own)
    assert model.model.norm.weight.is_meta
    assert_same(logits(unpatch_model(model)), with_hub_kernels)


@pytest.mark.parametrize("modes", [("INFERENCE", "TRAINING"), ("INFERENCE",), ("TRAINING",)])
def test_unpatching_gives_back_what_would_be_there(load, modes):
    _, untouched = load(modes=modes)
    model = copy.deepcopy(untouched)
    for switch in (lambda model: None, *SWITCHES):
        patch_model(model)
        switch(model), switch(untouched)
        assert_same(logits(unpatch_model(model)), logits(untouched))
        assert vars(model.model.norm).keys() == vars(untouched.model.norm).keys()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_go_on_as_the_original_does(load, duplicate):
    own, model = load()
    with_hub_kernels, kept = logits(model), duplicate(patch_model(copy.deepcopy(model), hub_kernels="keep"))
    twin = duplicate(patch_model(model))
    assert_runs_our_kernels(twin, own)
    assert_runs_our_kernels(twin.train().eval(), own)
    assert not all_calls(model)
    assert_same(logits(unpatch_model(twin)), with_hub_kernels)
    assert_same(logits(kept.train().eval()), with_hub_kernels)


def test_keep_gives_way_for_as_long_as_there_is_a_hub_kernel(load):
    own, model = load(modes=["INFERENCE"])
    with_hub_kernels = logits(model)
    patch_model(model, hub_kernels="keep")
    for _ in range(2):
        assert_same(logits(model.eval()), with_hub_kernels)
        found = report(model)
        assert not found.patched and not found.fused and len(found.skipped) == len(found.hub_kernels) == NORMS
        assert 'hub_kernels="replace"' in found.skipped["model.norm"]
        assert_runs_our_kernels(model.train(), own)


def test_other_hub_kernels_stay_and_are_listed(load):
    _, model = load({"RMSNorm": RMSNorm, "SiLU": SiLU, "rotary_pos_emb": Rotary})
    found = report(patch_model(model, exclude=["model.norm"], fuse=["norm"]).train())
    assert found.hub_kernels == {
        **{f"model.layers.{index}.mlp.act_fn": "SiLU" for index in range(2)},
        **{f"model.layers.{index}.self_attn.rotary_pos_emb": "rotary_pos_emb" for index in range(2)},
        "model.norm": "RMSNorm",
    }
    assert "Hub kernel SiLU" in str(found)
    assert all("in place of a Hub kernel" in text for text in found.patched.values())
    assert verify(model, tokens()).identical
    assert_on_kernels(model, "cpu")


def test_verify_leaves_an_unpatched_model_its_hub_kernels(load):
    _, model = load()
    before = logits(model)
    assert verify(model, tokens()).identical
    assert_same(logits(model), before)


def test_another_librarys_forward_is_not_taken_for_a_hub_kernel(load):
    _, model = load()
    model.model.norm.forward = MethodType(lambda self, x: x, model.model.norm)
    assert "replaced its `forward`" in report(patch_model(model)).skipped["model.norm"]


def test_the_take_over_is_announced_once(load, caplog):
    _, model = load()
    hub.announce_take_over.cache_clear()
    patch_model(model, hub_kernels="keep")
    assert "hf_fastnorm" not in caplog.text
    patch_model(model).train().eval()
    assert caplog.text.count('hub_kernels="keep"') == 1
