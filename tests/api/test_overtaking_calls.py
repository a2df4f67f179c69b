"""An activation or a norm runs after a later projection only if that cannot change what it reads."""

import pytest
import torch
import torch.nn.functional as F
from regions import BF16, WIDTH, Mlp, assert_same_both_ways, kernel_calls
from support import all_calls, assert_same, randn, small_model, tokens, with_patched_copy
from torch import nn
from transformers.pytorch_utils import Conv1D


def keep_gate(mlp):
    kept = []
    mlp.gate_proj.register_forward_hook(lambda module, args, output: kept.append(output))
    return lambda *_: (kept.pop().abs_(), None)[1]


def edit_in_a_hook(mlp):
    mlp.up_proj.register_forward_hook(keep_gate(mlp))


def edit_in_a_pre_hook(mlp):
    mlp.up_proj.register_forward_pre_hook(keep_gate(mlp))


def edit_in_a_childs_hook(mlp):
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    mlp.up_proj[0].register_forward_hook(keep_gate(mlp))


def edit_in_a_wrapped_forward(mlp):
    edit, forward = keep_gate(mlp), mlp.up_proj.forward
    mlp.up_proj.forward = lambda x: edit() or forward(x)


def edit_in_a_subclasses_call(mlp):
    edit = keep_gate(mlp)
    mlp.up_proj.__class__ = type("Own", (nn.Linear,), {"__call__": lambda self, x: edit() or self.forward(x)})


class IntoBuffer(nn.Linear):
    def forward(self, x):
        return self.shared.copy_(super().forward(x))


def share_one_buffer(mlp):
    shared = mlp.up_proj.weight.new_empty(2, 9, WIDTH)
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.__class__, projection.shared = IntoBuffer, shared


def work_in_place_on_a_passed_input(mlp):
    mlp.gate_proj, mlp.up_proj = nn.Identity(), nn.Sequential(nn.ReLU(inplace=True), mlp.up_proj)


def change_the_activation_in_a_hook(mlp):
    mlp.act_fn = nn.LeakyReLU(0.1)
    mlp.up_proj.register_forward_hook(lambda *_: setattr(mlp.act_fn, "negative_slope", 0.7))


CHANGES = [
    edit_in_a_hook,
    edit_in_a_pre_hook,
    edit_in_a_childs_hook,
    edit_in_a_wrapped_forward,
    edit_in_a_subclasses_call,
    share_one_buffer,
    work_in_place_on_a_passed_input,
    change_the_activation_in_a_hook,
]


def mlps(device, cls=Mlp):
    return *with_patched_copy(cls().to(device, BF16), backend=device), randn(2, 9, WIDTH, dtype=BF16, device=device)


@pytest.mark.parametrize("change", CHANGES)
def test_an_activation_keeps_its_turn(change, device, no_grad):
    stock, patched, x = mlps(device)
    assert_same(patched(x), stock(x))
    change(stock), change(patched)
    assert_same(patched(x.clone()), stock(x.clone()))
    assert kernel_calls(patched, "activation", device) == (1, 1)
    assert any("`up_proj` would run first" in label for label in all_calls(patched, "activation"))


def test_it_is_fused_again_when_the_hook_goes(device, no_grad):
    stock, patched, x = mlps(device)
    with patched.up_proj.register_forward_hook(lambda *_: None):
        patched(x)
    assert_same(patched(x), stock(x))
    assert kernel_calls(patched, "activation", device) == (1, 1)


def test_a_global_hook_and_a_later_child_are_noticed(device, no_grad):
    stock, patched, x = mlps(device)
    for mlp in (stock, patched):
        mlp.up_proj = nn.Sequential(mlp.up_proj)
    patched(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        patched(x)
    patched(x)
    for mlp in (stock, patched):
        mlp.up_proj.append(nn.Identity())[1].register_forward_hook(keep_gate(mlp))
    assert_same(patched(x), stock(x))
    assert kernel_calls(patched, "activation", device) == (2, 2)


def with_lora(mlp):
    peft = pytest.importorskip("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False), mlp)


HARMLESS = {
    "a hook on the gate": lambda mlp: mlp.gate_proj.register_forward_hook(lambda module, args, output: output.abs_()),
    "Conv1D": lambda mlp: setattr(mlp, "up_proj", Conv1D(WIDTH, WIDTH).to(mlp.up_proj.weight)),
    "dropout": lambda mlp: setattr(mlp, "up_proj", nn.Sequential(nn.Dropout(), mlp.up_proj)),
    "LoRA": with_lora,
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_known_layers_may_go_first(change, device):
    stock, patched, x = mlps(device)
    for mlp in (stock, patched):
        torch.manual_seed(0)
        change(mlp)
    assert_same_both_ways(patched, stock, [x])
    assert kernel_calls(patched, "activation", device) == (1, 0)


KEPT = []


def edit_kept(x):
    KEPT.pop().abs_()
    return x


class Functional(Mlp):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x)) * F.linear(x, self.up_proj.weight.t()).view(x.shape)


class CallsAGlobal(Mlp):
    def forward(self, x):
        return self.act_fn(self.gate_proj(x)) * edit_kept(x)


class CallsAVariable(Mlp):
    def forward(self, x, function=edit_kept):
        return self.act_fn(self.gate_proj(x)) * function(x)


class CallsAMethod(Mlp):
    def edit(self, x):
        return edit_kept(x)

    def forward(self, x):
        return self.act_fn(self.gate_proj(x)) * self.edit(x)


@pytest.mark.parametrize("cls", [Functional, CallsAGlobal, CallsAVariable, CallsAMethod])
def test_of_functions_only_torchs_may_go_first(cls, device, no_grad):
    stock, patched, x = mlps(device, cls)
    for mlp in (stock, patched):
        mlp.gate_proj.register_forward_hook(lambda module, args, output: KEPT.append(output))
    assert_same(patched(x), stock(x))
    assert kernel_calls(patched, "activation", device)[0] == (cls is Functional)
    KEPT.clear()


@pytest.mark.parametrize("edited", ["input", "weight"])
def test_a_query_norm_keeps_its_turn(edited, device, no_grad):
    models = with_patched_copy(small_model("qwen3", BF16, device), replay=False)
    for model in models:
        attention, kept = model.model.layers[0].self_attn, []
        attention.q_proj.register_forward_hook(lambda module, args, output, kept=kept: kept.append(output))
        target = kept.pop if edited == "input" else lambda weight=attention.q_norm.weight: weight
        attention.v_proj.register_forward_hook(lambda *_, target=target: (target().abs_().add_(1), None)[1])
    assert_same(*(model(tokens(device)).logits for model in models))
    assert all_calls(models[1], "rotary")[f"{device} with rotary"] == 1  # in the other layer
