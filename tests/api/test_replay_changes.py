"""Whatever changes between two calls, or in the middle of one, the next result is stock's."""

import copy
import random
import sys
from contextlib import ExitStack, nullcontext

import pytest
import torch
import torch.nn.functional as F
from replaying import Decoder, Race, gaps, layer_calls, replayed_calls, replaying, twins, without_python
from support import assert_same
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm import patch_model, report, unpatch_model

pytestmark = pytest.mark.usefixtures("no_grad")


def last(model):
    return model.model.layers[-1]


def optimiser_step(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    torch.optim.SGD(model.parameters(), 0.01).step()


def new_data(model):
    for each in model.parameters():
        each.data = each.data * 1.01


def trip_to_the_cpu(model):
    device = model.device
    model.cpu()
    torch.cuda.empty_cache()
    optimiser_step(model)
    model.to(device)


def another_attention(model):
    model.set_attn_implementation("sdpa" if model.config._attn_implementation == "eager" else "eager")


def transposed_weight(model):
    weight = last(model).mlp.down_proj.weight
    weight.data = weight.data.T.contiguous().T


def new_projection(model):
    old = last(model).self_attn.o_proj
    last(model).self_attn.o_proj = nn.Linear(*old.weight.shape[::-1], device=model.device, dtype=model.dtype)


CHANGES = {
    "an optimiser step": optimiser_step,
    "assigned weights": lambda model: model.load_state_dict(
        {name: each * 0.9 for name, each in model.state_dict().items()}, assign=True
    ),
    "new data": new_data,
    "new data in one norm": lambda model: new_data(last(model).post_attention_layernorm),
    "a trip to the CPU": trip_to_the_cpu,
    "a transposed weight": transposed_weight,
    "another attention": another_attention,
    "a new projection": new_projection,
    "a new activation": lambda model: setattr(last(model).mlp, "act_fn", nn.Softplus(torch.rand(()).item() + 1)),
    "a new epsilon": lambda model: setattr(last(model).post_attention_layernorm, "variance_epsilon", 0.1),
    "a new scaling": lambda model: setattr(last(model).self_attn, "scaling", torch.rand(()).item()),
    "a forward on the instance": lambda model: setattr(last(model).mlp.up_proj, "forward", up_by_repeating),
    "a hook": lambda model: last(model).mlp.register_forward_hook(lambda module, args, output: output * 1.5),
    "no hooks": lambda model: last(model).mlp._forward_hooks.clear(),
    "training mode": lambda model: model.train(not model.training),
}


def up_by_repeating(x):
    return x.repeat(1, 1, 2)[..., :256]


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_two_steps(name, device):
    Race(*twins(device=device)).change(CHANGES[name])


def test_a_norm_that_loses_its_call_impl_and_then_its_patch(device):
    stock, patched = twins(device=device)
    for layer in patched.model.layers:
        del layer.post_attention_layernorm._call_impl
    race = Race(stock, patched)
    unpatch_model(patched.model.layers[1].post_attention_layernorm)
    race.settle()
    assert_all_layers_replay(race)


def test_a_cast(device):
    Race(*twins(device=device)).change(lambda model: model.bfloat16(), restart=True)


def test_replaced_code(device, monkeypatch):
    race, linear = Race(*twins(device=device)), F.linear
    monkeypatch.setattr(F, "linear", lambda *args: linear(*args) * 0.9)
    race.change(id)
    monkeypatch.setattr(type(last(race.models[0]).mlp), "forward", lambda self, x: x.tanh() * 2)
    race.change(id)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
def test_autocast(weights, device):
    race = Race(*twins(device=device, dtype=weights))
    for dtype in (torch.bfloat16, torch.float16) if weights == torch.float32 else (torch.bfloat16,):
        with torch.autocast(device, dtype):
            for decoder in race.decoders:
                decoder.restart()
            before = replayed_calls(race.models[1])
            race.step(8)
            assert replayed_calls(race.models[1]) > before


def test_a_mode_sees_every_operation(device):
    race, totals = Race(*twins(device=device)), []
    for decoder in race.decoders:
        with FlopCounterMode(display=False) as counter:
            decoder.step()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


def test_a_default_device_does_not_stop_it(device):
    with torch.device(device):
        Race(*twins(device=device))


def test_lora_adapters(device):
    peft = pytest.importorskip("peft")
    stock, _ = twins(device=device)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    stock = peft.get_peft_model(stock, config).eval()
    stock.add_adapter("other", config)
    race = Race(stock.eval(), patched := patch_model(copy.deepcopy(stock), replay=True))
    assert not gaps(patched)

    def rescale(model):
        last(model.get_base_model()).mlp.down_proj.set_scale("other", 3.0)

    race.change(lambda model: model.set_adapter("other"))
    race.change(rescale)
    for name in ("disable_adapter_layers", "enable_adapter_layers", "merge_adapter", "unmerge_adapter"):
        race.change(lambda model, name=name: getattr(model.base_model, name)())


class Int8Weight(torch.Tensor):
    """Quantised as torchao's and quanto's weights are: the layer stays an `nn.Linear`."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.linear:
            return super().__torch_function__(function, types, args, kwargs)
        x, weight, bias = args
        return F.linear(x, weight.as_subclass(torch.Tensor).to(x.dtype), bias) * weight.scale


def quantise_a_weight(model):
    projection = last(model).mlp.up_proj
    scale = projection.weight.abs().max().item() / 127
    weight = (projection.weight / scale).round().to(torch.int8).as_subclass(Int8Weight)
    del projection.weight
    projection.weight, weight.scale = weight, scale


def test_a_quantised_weight_is_left_to_its_own_code(device):
    race = Race(*twins(device=device))
    race.change(quantise_a_weight)
    assert gaps(race.models[1]) == {"mlp"}
    race.change(lambda model: setattr(last(model).mlp.up_proj.weight, "scale", 0.01))
    assert_all_layers_replay(race)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_an_mlp_of_quantised_modules():
    race = Race(*twins())
    race.change(lambda model: torch.ao.quantization.quantize_dynamic(last(model).mlp, inplace=True))
    assert gaps(race.models[1]) == {"mlp"}
    assert_all_layers_replay(race)


@pytest.mark.parametrize("part", ["mlp.up_proj", "mlp", "post_attention_layernorm", ""])
def test_offloaded_parts_of_a_layer(part, device):
    accelerate, race = pytest.importorskip("accelerate"), Race(*twins(device=device))
    race.change(lambda model: accelerate.cpu_offload(last(model).get_submodule(part), torch.device(device)))
    assert all(each.is_meta for each in last(race.models[1]).get_submodule(part).parameters())
    if part:
        assert_all_layers_replay(race)
    race.change(accelerate.hooks.remove_hook_from_submodules)
    assert_all_layers_replay(race)


def assert_all_layers_replay(race):
    before = replayed_calls(race.models[1])
    race.step()
    assert replayed_calls(race.models[1]) - before == len(race.models[1].model.layers), report(race.models[1])


@pytest.mark.parametrize("place", ["", "self_attn", "self_attn.k_proj", "post_attention_layernorm", "mlp.act_fn", None])
def test_hooks_fire_as_in_stock(place, device):
    race, seen = Race(*twins(device=device)), []

    def hook(module, args, output):
        value = output if isinstance(output, torch.Tensor) else output[0]
        seen.append(value.sum().item())

    handles = [
        nn.modules.module.register_module_forward_hook(hook)
        if place is None
        else last(model).get_submodule(place).register_forward_hook(hook)
        for model in race.models[: 1 if place is None else 2]
    ]
    try:
        for _ in range(8):
            race.step()
            assert seen and seen[: len(seen) // 2] == seen[len(seen) // 2 :]
            seen.clear()
        with nullcontext() if place is None else replaying(race.models[1]):
            race.step()
    finally:
        for handle in handles:
            handle.remove()
    seen.clear()
    race.settle()
    with without_python():
        race.decoders[1].step()
    assert not seen and not gaps(race.models[1])


SURPRISES = {
    "another dtype": lambda model, args, output: output.bfloat16(),
    "another shape": lambda model, args, output: output[:1],
    "a number": lambda model, args, output: 0.5,
    "a changed input": lambda model, args, output: (args[0].mul_(2), output[:1])[1],
    "a changed module": lambda model, args, output: setattr(last(model).mlp, "act_fn", nn.Tanh()),
    "moved weights": lambda model, args, output: new_data(last(model).mlp),
}


@pytest.mark.parametrize("name", SURPRISES)
def test_a_hook_that_suddenly_does_something_else(name, device):
    models, calls = twins(device=device), [[0], [0]]
    for model, made in zip(models, calls, strict=True):

        def hook(module, args, output, model=model, made=made):
            made[0] += 1
            return SURPRISES[name](model, args, output) if made[0] == 12 else None

        last(model).self_attn.o_proj.register_forward_hook(hook)
    race = Race(*models)
    race.step(8)
    race.settle()
    assert calls[0] == calls[1]
    assert_same(*([each.keys for each in decoder.cache.layers] for decoder in race.decoders))


def test_an_error_in_a_hook_comes_through_the_layers_own_code(device):
    _, patched = twins(device=device)
    calls = [0]

    def hook(*_):
        calls[0] += 1
        if calls[0] == 10:
            raise KeyError("from the hook")

    last(patched).mlp.up_proj.register_forward_hook(hook)
    decoder = Decoder(patched)
    with replaying(patched):
        for _ in range(8):
            decoder.step()
    with pytest.raises(KeyError, match="from the hook") as caught:
        decoder.step()
    assert sum("modeling_llama.py" in str(each.path) for each in caught.traceback) == 4 and calls == [10]
    assert [layer.keys.shape[2] for layer in decoder.cache.layers] == [18, 18]


def test_a_setting_that_changes_all_the_time_leaves_the_other_parts_replayed():
    race = Race(*twins(replay="auto"))
    for step in range(60):
        for model in race.models:
            last(model).self_attn.scaling = 1 / (step + 1)
        race.step()
    assert "changes too often" in report(race.models[1]).replay["model.layers.1"]
    before = layer_calls(race.models[1])["replayed"]
    for model in race.models:
        last(model).self_attn.scaling = 2.0
    race.step()
    assert layer_calls(race.models[1])["replayed"] == before + 1  # the first layer


def test_a_hook_that_keeps_outputs_is_part_of_the_trace(device):
    race, kept, counts = Race(*twins(device=device)), [([], {}), ([], {})], [{"calls": 0}, {"calls": 0}]
    for model, (listed, named), count in zip(race.models, kept, counts, strict=True):
        for index, layer in enumerate(model.model.layers):

            def keep(module, args, output, listed=listed, named=named, count=count, index=index):
                listed.append(output)
                named[module] = named[index] = module.latest = output.detach()
                count["calls"] += 1

            layer.mlp.down_proj.register_forward_hook(keep)
    race.settle()
    race.decoders[0].step()
    with without_python():
        race.decoders[1].step()
    assert_same(*([listed, [*named.values()]] for listed, named in kept))
    assert counts[0] == counts[1] and last(race.models[1]).mlp.down_proj.latest is kept[1][1][1]


def test_a_hook_that_is_registered_anew_for_each_call(device):
    race = Race(*twins(device=device, replay="auto"))
    for step in range(12):
        vector = torch.randn(192, device=device)
        with ExitStack() as stack:
            for model in race.models:
                stack.enter_context(last(model).mlp.register_forward_hook(lambda _, a, out, v=vector: out + v))
            expected = race.decoders[0].step().logits
            with without_python() if step > 4 else nullcontext():
                assert_same(race.decoders[1].step().logits, expected)


def test_a_setting_that_changes_at_every_call_costs_few_traces(monkeypatch, capsys):
    race = Race(*twins(replay="auto"))
    monkeypatch.setenv("HF_FASTNORM_DEBUG", "1")
    for step in range(100):
        for model in race.models:
            model.model.layers[0].self_attn.scaling = 1 / (step + 1)
        race.step()
    printed = capsys.readouterr().err
    assert 2 <= printed.count("traced LlamaForCausalLM") <= 3 and printed.count("traced LlamaModel") <= 3
    assert "missed a trace: self.model.layers.0.self_attn.scaling == " in printed


@pytest.mark.parametrize("failing", range(1, 300, 70))
def test_memory_runs_out_while_a_call_is_traced_checked_or_played(failing):
    stock, patched = twins()
    decoders, calls = (Decoder(stock), Decoder(patched)), []

    def run_out(frame, event, function):
        if event == "c_call" and frame.f_globals.get("__warningregistry__") is False:  # an operation of ours
            calls.append(None)
            if len(calls) == failing:
                del frame  # with it, this would pass for a signal handler
                raise torch.OutOfMemoryError("out of memory")

    for _ in range(6):
        expected = decoders[0].step().logits
        sys.setprofile(run_out)
        try:
            actual = decoders[1].step().logits
        finally:
            sys.setprofile(None)
        assert_same(actual, expected)
    assert len(calls) >= failing
    assert_same(*([layer.keys for layer in decoder.cache.layers] for decoder in decoders))


def test_a_hook_that_switches_gradients_on(device):
    models, is_on = twins(device=device), []
    for model in models:
        last(model).input_layernorm.register_forward_hook(lambda *_: (is_on and torch.set_grad_enabled(True), None)[1])
    race = Race(*models)
    is_on.append(True)
    for decoder in race.decoders:
        with torch.no_grad():
            decoder.model(torch.full((1, 3), 5, device=device)).logits.square().sum().backward()
    assert_same(*([each.grad for each in model.parameters() if each.grad is not None] for model in models))


def test_a_wrapper_that_is_put_on_and_taken_off(device, monkeypatch):
    race, seen = Race(*twins(device=device)), []
    with monkeypatch.context() as patch:
        patch.setattr(F, "silu", lambda x, own=F.silu, **options: print(end="") or seen.append(1) or own(x, **options))
        race.step(10)
    assert len(seen) == 2 * 2 * 10
    with without_python():
        race.decoders[1].step()


@pytest.mark.parametrize("seed", range(2))
def test_random_changes_between_calls(seed, device):
    chooser, race = random.Random(seed), Race(*twins("qwen3", device))
    for turn in range(20):
        changes, batch = chooser.sample(list(CHANGES.values()), chooser.randint(0, 2)), chooser.choice([0, 0, 0, 1, 2])
        for decoder in race.decoders:
            torch.manual_seed(turn)
            for change in changes:
                change(decoder.model)
            if batch:
                decoder.batch = batch
                decoder.restart()
        race.step(chooser.randint(1, 9))
    assert replayed_calls(race.models[1]) > layer_calls(race.models[1]).total() / 3
