"""Patched models inside the libraries that people use them with."""

import copy
import os

import pytest
import torch
from stored_layer import Layer
from support import (
    SMOLLM,
    all_calls,
    assert_on_kernels,
    assert_same,
    jit_trace,
    randn,
    randomise_norms,
    run_python,
    small_model,
    tokens,
    with_patched_copy,
)
from torch import nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, pipeline

from hf_fastnorm import patch_model, report, unpatch_model, verify

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.mark.hub
def test_pipeline():
    generator = pipeline("text-generation", SMOLLM, device="cpu")
    options = {"max_new_tokens": 8, "do_sample": False}
    expected = generator("Gravity is", **options)
    with pytest.raises(TypeError, match=r"pass its `\.model`"):
        patch_model(generator)
    patch_model(generator.model)
    assert generator("Gravity is", **options) == expected
    assert_on_kernels(generator.model, "cpu")


@pytest.mark.hub
def test_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    model, sentences = (
        SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu"),
        ["One.", "And another."],
    )
    expected = model.encode(sentences, convert_to_tensor=True)
    assert_same(patch_model(model).encode(sentences, convert_to_tensor=True), expected)
    assert_on_kernels(model, "cpu")
    assert not report(model).skipped


@pytest.mark.parametrize("order", ["patch first", "wrap first"])
def test_peft_with_modules_to_save(order, device):
    from peft import LoraConfig, get_peft_model

    def wrapped(model):
        torch.manual_seed(1)
        config = LoraConfig(
            target_modules=["q_proj"], init_lora_weights=False, modules_to_save=["post_attention_layernorm"]
        )
        model = get_peft_model(model, config)
        for name, parameter in model.named_parameters():
            if "modules_to_save" in name:
                parameter.mul_(1.5)
        return model

    base = small_model("llama", device=device)
    stock = wrapped(copy.deepcopy(base))
    patched = wrapped(patch_model(base)) if order == "patch first" else patch_model(wrapped(base))
    assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)
    with patched.disable_adapter(), stock.disable_adapter():
        assert_same(patched(tokens(device)).logits, stock(tokens(device)).logits)
    assert_on_kernels(patched, device)
    assert not report(patched).skipped


def device_map(device):
    main = 0 if device == "cuda" else "cpu"
    everything = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "lm_head"], main)
    return {**everything, "model.layers.0": "cpu", "model.layers.1": "disk", "model.norm": "disk"}


@pytest.mark.parametrize("order", ["patch first", "offload first"])
@pytest.mark.parametrize("where", ["device_map", "cpu_offload"])
def test_offload(order, where, device, tmp_path):
    from accelerate import cpu_offload, dispatch_model
    from accelerate.hooks import remove_hook_from_submodules

    def offloaded(model):
        if where == "cpu_offload":
            return cpu_offload(model, torch.device(device))
        return dispatch_model(model, device_map(device), offload_dir=tmp_path)

    model = small_model("llama")
    expected = copy.deepcopy(model).to(device)(tokens(device)).logits
    model = offloaded(patch_model(model)) if order == "patch first" else patch_model(offloaded(model))
    assert model.model.norm.weight.is_meta
    assert_same(model(tokens(device)).logits, expected)
    assert_on_kernels(model, device)
    assert verify(model, tokens(device)).identical

    assert_same(unpatch_model(model)(tokens(device)).logits, expected)
    remove_hook_from_submodules(patch_model(model))
    assert len(report(patch_model(model)).patched) == 5
    assert all(module.forward.__self__ is module for module in unpatch_model(model).modules())


def test_loading_with_a_device_map(device, tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map=device_map(device), offload_folder=tmp_path / "offload", use_kernels=False
    )
    assert verify(patch_model(model), tokens(device)).identical
    assert_on_kernels(model, device)


def test_a_hook_that_supplies_the_weight():
    stock, patched = with_patched_copy(small_model("llama"))
    norm = patched.model.layers[0].post_attention_layernorm
    weight = norm.weight
    del norm.weight
    norm.register_forward_pre_hook(lambda module, _: setattr(module, "weight", weight.detach()))
    norm.register_forward_hook(lambda module, *_: delattr(module, "weight"))
    assert_same(patched(tokens()).logits, stock(tokens()).logits)
    assert_on_kernels(patched, "cpu")


def test_data_parallel_replicas_use_their_own_weights():
    patched, x = patch_model(nn.LayerNorm(64)), randn(3, 64)
    patched(x)
    replica = patched._replicate_for_data_parallel()
    replica.weight, replica.bias = randn(64), randn(64)
    assert_same(replica(x), nn.functional.layer_norm(x, (64,), replica.weight, replica.bias))
    assert all_calls(patched) == {"cpu": 2}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_see_the_original_operations():
    stock, patched = with_patched_copy(small_model("llama").model.norm)
    x, other = randn(3, 192), randn(3, 192)
    patched(x)
    assert_same(jit_trace(patched, x, check_trace=False)(other), stock(other))
    assert_same(torch.fx.symbolic_trace(nn.Sequential(patched))(other), stock(other))


@pytest.mark.parametrize("exclude", [(), ("layers.0",)])
def test_accelerates_fsdp_policy_wraps_every_layer(exclude, monkeypatch):
    from accelerate import FullyShardedDataParallelPlugin

    monkeypatch.setattr(os, "environ", os.environ.copy())  # the plugin leaves its settings there

    def wrapped(model):
        plugin = FullyShardedDataParallelPlugin(auto_wrap_policy="transformer_based_wrap")
        plugin.set_auto_wrap_policy(model)
        return [name for name, module in model.named_modules() if plugin.auto_wrap_policy(module, False, 0)]

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    stock = AutoModel.from_config(AutoConfig.for_model("modernbert", **sizes))
    patched = patch_model(copy.deepcopy(stock), exclude=exclude)
    assert report(patched).fused
    assert wrapped(patched) == wrapped(stock) and "layers.3" in wrapped(stock)


@pytest.mark.parametrize("order", ["patch first", "cache first"])
def test_diffusers_first_block_cache(order):
    diffusers = pytest.importorskip("diffusers")

    def cached(model):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
        return model

    def steps(model):
        with model.cache_context("cond"):
            return [model(x + step / 100, text, timestep=torch.tensor([9 - step])).sample for step in range(3)]

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 2}
    sizes |= {"time_embed_dim": 8, "text_embed_dim": 8, "max_text_seq_length": 4}
    base = diffusers.CogVideoXTransformer3DModel(**sizes, sample_width=4, sample_height=4, sample_frames=1).eval()
    x, text = randn(1, 1, 4, 4, 4), randn(1, 4, 8)
    stock = cached(copy.deepcopy(randomise_norms(base)))
    patched = cached(patch_model(base)) if order == "patch first" else patch_model(cached(base))
    assert_same(steps(patched), steps(stock))
    assert_on_kernels(patched, "cpu")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("order", ["patch first", "prepare first"])
def test_torch_ao_quantises_the_same_modules(order):
    from torch.ao import quantization

    def prepared(model):
        model.qconfig = quantization.default_qconfig
        return quantization.prepare(model)

    layers = [quantization.QuantStub(), nn.Linear(32, 32), nn.LayerNorm(32), quantization.DeQuantStub()]
    base, x = randomise_norms(nn.Sequential(*layers)).eval(), randn(20, 32)
    stock = prepared(copy.deepcopy(base))
    patched = prepared(patch_model(base)) if order == "patch first" else patch_model(prepared(base))
    assert_same(patched(x), stock(x))
    assert all_calls(patched) == ({"cpu": 1} if order == "patch first" else {})  # its observer is a module inside it
    stock, patched = quantization.convert(stock), quantization.convert(patched)
    assert type(patched[2]) is type(stock[2]) is not nn.LayerNorm
    assert_same(patched(x), stock(x))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("order", ["patch first", "wrap first"])
def test_opacus_gives_the_same_gradients_for_each_sample(order):
    opacus = pytest.importorskip("opacus")

    @torch.enable_grad()
    def gradients(model):
        model(x).pow(3).sum().backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    base, x, wrap = randomise_norms(Layer()), randn(5, 3, 8), opacus.GradSampleModule
    stock = wrap(copy.deepcopy(base))
    patched = wrap(patch_model(base)) if order == "patch first" else patch_model(wrap(base))
    assert_same(gradients(patched), gradients(stock))
    assert_on_kernels(patched, "cpu")


EDITED = """
import torch
class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(1, 2, 64))
    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS))
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = Norm()
    def forward(self, x):
        return self.norm(x + x) * FACTOR
"""


def test_ipython_reloads_a_patched_model(tmp_path):
    pytest.importorskip("IPython")
    printed = run_python(
        """
        import os, pathlib, sys
        from IPython import InteractiveShell

        sys.path.insert(0, sys.argv[1])
        path, shell = pathlib.Path(sys.argv[1], "edited.py"), InteractiveShell.instance()

        def save(eps, factor, time):
            path.write_text(sys.argv[2].replace("EPS", eps).replace("FACTOR", factor))
            os.utime(path, (time, time))

        def run(cell):
            shell.run_cell(cell).raise_error()

        save("1e-6", "2", 1000)
        run("%load_ext autoreload")
        run("%autoreload 2")
        run("import torch, edited, hf_fastnorm; from support import all_calls, assert_same")
        run("x, stock, patched = torch.randn(3, 64), edited.Block(), hf_fastnorm.patch_model(edited.Block())")
        run("torch.set_grad_enabled(False); last = stock(x); assert_same(patched(x), last)")
        for time, settings in enumerate([("1e-6", "3"), ("0.5", "3")], 2000):
            save(*settings, time)
            run("assert_same(patched(x), stock(x)); assert not torch.equal(stock(x), last); last = stock(x)")
        run("print(all_calls(patched)['cpu'] + all_calls(patched)['cpu with add'])")
        """,
        tmp_path,
        EDITED,
        IPYTHONDIR=str(tmp_path),
    )
    assert printed.strip() == "3"
