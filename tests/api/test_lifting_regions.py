"""Lifting a region out of a `forward` must leave all else that the code does as it was."""

import traceback

import pytest
import torch
import torch.nn.functional as F
from regions import BF16, WIDTH, Mlp, assert_same_both_ways, kernel_calls
from support import all_calls, assert_same, randn, with_patched_copy
from torch import nn

from hf_fastnorm import patch_model

SCALE = 2.0


class Block(Mlp):
    def __init__(self):
        super().__init__()
        self.dropout, self.same, self.in_place = nn.Dropout(0.5), nn.Identity(), nn.ReLU(inplace=True)
        self.scale, self.log = 2.0, []

    def note(self, name, value=None):
        self.log.append(name)
        return value

    def rescale(self, x):
        self.scale += 1
        return self.up_proj(x)

    @property
    def noise(self):
        return torch.rand(()).item()


def halve_first(tensors):
    return tensors[0].mul_(0.5) + 1


def pair(first, second):
    return first + second


def one_expression(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


def several_statements(self, x):
    gate = self.gate_proj(x)
    gate = self.act_fn(gate)
    up = self.up_proj(x)
    hidden = gate * up
    return self.down_proj(hidden)


def input_rebound_between(self, x):
    hidden = self.gate_proj(x)
    gate = self.act_fn(hidden)
    hidden = self.up_proj(x)
    return gate * hidden


def effects_between(self, x):
    gate = self.act_fn(self.note("gate", self.gate_proj(x)))
    up = self.note("up", self.up_proj(x))
    return self.note("last", pair(self.note("before", x), gate * self.note("inside", up)))


def random_numbers_between(self, x):
    gate = self.act_fn(self.dropout(self.gate_proj(x)))
    up = self.dropout(self.up_proj(x))
    return self.dropout(gate * up)


def in_branches(self, x):
    if x.ndim == 7:
        hidden = x
    else:
        gate = self.act_fn(self.gate_proj(x))
        hidden = gate * self.up_proj(x)
    return hidden


def as_keyword_and_beside_stars(self, x):
    return pair(*[x], **{}, second=self.act_fn(self.gate_proj(x)) * self.up_proj(*[x]))


def walrus_in_a_leaf(self, x):
    return self.act_fn(gate := self.gate_proj(x)) * (up := self.up_proj(x)), gate, up


def torchs_function(self, x):
    return F.silu(self.gate_proj(x)) * self.up_proj(x)


def slices_of_one_tensor(self, x):
    joint = torch.cat([self.gate_proj(x), self.up_proj(x)], -1)
    return self.act_fn(joint[..., :WIDTH]) * joint[..., WIDTH:]


def gate_read_later(self, x):
    gate = self.gate_proj(x)
    hidden = self.act_fn(gate) * self.up_proj(x)
    return hidden, gate * gate


def shape_read_between(self, x):
    gate = self.gate_proj(x)
    return self.act_fn(gate) * self.up_proj(x).view(gate.shape)


def result_changed_in_place(self, x):
    hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
    hidden += x
    return hidden


FUSED = [
    one_expression,
    several_statements,
    input_rebound_between,
    random_numbers_between,
    in_branches,
    as_keyword_and_beside_stars,
    torchs_function,
    slices_of_one_tensor,
    gate_read_later,
    shape_read_between,
    result_changed_in_place,
]


def read_later(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    return hidden, gate


def read_after_a_branch(self, x):
    gate = x
    if x.ndim:
        gate = self.act_fn(self.gate_proj(x))
        x = gate * self.up_proj(x)
    if not x.ndim:
        gate = x
    return x, gate


def read_in_the_next_round(self, x):
    gate = x
    for _ in range(2):
        x = x + gate
        gate = self.act_fn(self.gate_proj(x))
        x = gate * self.up_proj(x)
    return x


def read_in_finally(self, x):
    try:
        gate = self.act_fn(self.gate_proj(x))
        return gate * self.up_proj(x)
    finally:
        self.note(gate.sum().item())


def captured(self, x):
    def later():
        return gate

    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    return hidden, later()


def deleted_later(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    del gate
    return hidden


def read_through_locals(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    return hidden, locals()["gate"]


def read_through_vars(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    return hidden, vars()["gate"]


def read_through_eval(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    return hidden, eval("gate")


def name_reused_in_a_comprehension(self, x):
    gate = self.act_fn(self.gate_proj(x))
    hidden = gate * self.up_proj(x)
    copies = [x for gate in range(2)]
    return hidden, gate, copies[0] * 2


def rebound_by_a_walrus(self, x):
    gate = self.act_fn(self.gate_proj(x))
    return (gate := self.up_proj(x)) * gate


def input_rebound_by_a_walrus(self, x):
    hidden = self.gate_proj(x)
    gate = self.act_fn(hidden)
    return pair(hidden := self.up_proj(x), gate * hidden)


def rebound_within_the_expression(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(hidden) * (hidden := self.up_proj(x)) * hidden


def starred_activation(self, x):
    return self.act_fn(*[self.gate_proj(x)]) * self.up_proj(x)


def not_always_evaluated(self, x):
    gate = self.act_fn(self.gate_proj(x))
    return x * 2 if x.ndim else gate * self.note("never", x)


def attribute_changed_between(self, x):
    gate = self.act_fn(self.gate_proj(x)) * self.scale
    return gate * self.rescale(x)


def attribute_changed_before_the_first_operation(self, x):
    return self.scale * self.act_fn(self.rescale(x))


def global_changed_between(self, x):
    global SCALE
    SCALE = 2.0
    gate = self.act_fn(self.gate_proj(x)) * SCALE
    SCALE = 3.0
    return gate * self.up_proj(x)


def property_with_random_numbers(self, x):
    return self.act_fn(self.gate_proj(x)) * self.noise * (self.up_proj(x) + torch.rand(()).item())


def three_consumers(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(hidden) * self.up_proj(hidden * 2) + self.down_proj(hidden), hidden * 3


def three_consumers_by_another_name(self, x):
    hidden = self.gate_proj(x)
    alias = hidden
    return self.act_fn(hidden) * self.up_proj(alias), hidden * 3


def three_consumers_through_an_identity(self, x):
    return self.act_fn(self.same(x)) * self.up_proj(x), x * 3


MAYBE_FUSED = [
    effects_between,
    read_later,
    read_after_a_branch,
    read_in_the_next_round,
    read_in_finally,
    captured,
    deleted_later,
    read_through_locals,
    read_through_vars,
    read_through_eval,
    name_reused_in_a_comprehension,
    walrus_in_a_leaf,
    rebound_by_a_walrus,
    input_rebound_by_a_walrus,
    rebound_within_the_expression,
    starred_activation,
    not_always_evaluated,
    attribute_changed_between,
    attribute_changed_before_the_first_operation,
    global_changed_between,
    property_with_random_numbers,
    three_consumers,
    three_consumers_by_another_name,
    three_consumers_through_an_identity,
]


def edited_by_a_method(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(hidden) * hidden.add_(1)


def edited_by_a_statement(self, x):
    hidden = self.gate_proj(x)
    gate = self.act_fn(hidden)
    hidden[..., 0] = 5
    hidden += 1
    return gate * hidden


def edited_by_a_module(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(hidden) * (self.in_place(hidden) + 1)


def edited_inside_a_list(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(hidden) * halve_first([hidden])


def edited_through_its_base(self, x):
    joint = self.gate_proj(x)
    gate, _ = joint.chunk(2, -1)
    return self.act_fn(gate) * self.in_place(joint)[..., WIDTH // 2 :]


def edited_through_an_identity(self, x):
    hidden = self.gate_proj(x)
    return self.act_fn(self.same(hidden)) * (self.in_place(hidden) + 1)


def edited_earlier_in_the_last_statement(self, x):
    hidden = self.gate_proj(x)
    gate = self.act_fn(hidden)
    return pair(hidden.mul_(2), gate * x)


def activation_in_place(self, x):
    hidden = self.gate_proj(x)
    return self.in_place(hidden) * self.up_proj(x), hidden


EDITING = [
    edited_by_a_method,
    edited_by_a_statement,
    edited_by_a_module,
    edited_inside_a_list,
    edited_through_its_base,
    edited_through_an_identity,
    edited_earlier_in_the_last_statement,
    activation_in_place,
]


def blocks(forward, device="cpu"):
    return with_patched_copy(type("Block", (Block,), {"forward": forward})().to(device, BF16), backend=device)


def hidden_states(device="cpu"):
    return randn(2, 9, WIDTH, dtype=BF16, device=device)


def assert_does_the_same(patched, original, x, gradients=True):
    outcomes = []
    for block in (patched, original):
        torch.manual_seed(1)
        with torch.no_grad():
            outcomes.append((block(x), torch.rand(3, device=x.device)))
    assert_same(*outcomes)
    if gradients:
        assert_same_both_ways(patched, original, [x])
    assert patched.log == original.log


@pytest.mark.parametrize("forward", FUSED)
def test_these_run_on_a_kernel(forward, device):
    original, patched = blocks(forward, device)
    assert_does_the_same(patched, original, hidden_states(device))
    assert kernel_calls(patched, "activation", device) == (2, 0)


@pytest.mark.parametrize("forward", MAYBE_FUSED)
def test_variables_attributes_and_gradients_keep_their_order(forward):
    original, patched = blocks(forward)
    assert_does_the_same(patched, original, hidden_states())


@pytest.mark.parametrize("forward", EDITING)
def test_an_activation_does_not_wait_for_an_edit_of_its_input(forward):
    original, patched = blocks(forward)
    assert_does_the_same(patched, original, hidden_states(), gradients=False)


@pytest.mark.parametrize("forward", [one_expression, several_statements])
def test_hooks_fire_in_their_order(forward, device):
    original, patched = blocks(forward, device)
    x = hidden_states(device)
    for names in (["gate_proj", "down_proj"], ["act_fn"], ["up_proj"]):
        for block in (original, patched):
            for name in names:
                block.get_submodule(name).register_forward_hook(lambda *_, block=block, name=name: block.note(name))
        assert_does_the_same(patched, original, x)
    assert kernel_calls(patched, "activation", device) == (2, 4)


def test_an_activation_that_draws_random_numbers_keeps_its_turn():
    original, patched = blocks(random_numbers_between)
    original.act_fn = patched.act_fn = nn.RReLU()
    assert_does_the_same(patched, original, hidden_states())
    assert kernel_calls(patched, "activation", "cpu") == (0, 2)


def test_a_mode_sees_the_operations_in_their_order():
    class Lists(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x, lists = hidden_states(), []
    for block in blocks(several_statements):
        block(x)
        lists.append(seen := [])
        with Lists():
            block(x)
    assert lists[0] == lists[1]


def over_several_lines(self, x, up):
    gate = self.gate_proj(x)
    gate = self.act_fn(gate)
    up = self.same(up)
    hidden = gate * up
    return self.down_proj(hidden)


BAD_INPUTS = {
    "before the region": lambda x: (x[..., :3], x),
    "other width": lambda x: (x, x[..., :3]),
    "other length": lambda x: (x, x[:, :7]),
    "no tensor": lambda x: (x, None),
    "a string": lambda x: (x, "up"),
    "other device": lambda x: (x, x.to("meta")),
    "after the region": lambda x: (x, x.float()),
}


@pytest.mark.parametrize("bad", BAD_INPUTS.values(), ids=BAD_INPUTS)
def test_an_error_is_torchs_own_and_names_its_line(bad, no_grad):
    x, seen = hidden_states(), []
    for block in blocks(over_several_lines):
        block(x, x)
        with pytest.raises((RuntimeError, TypeError)) as caught:
            block(*bad(x))
        frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
        seen.append((caught.type, str(caught.value), caught.value.__context__, frames[-1].lineno))
    assert seen[0] == seen[1]
    assert all_calls(block, "activation")["cpu"]


def test_a_forward_without_source_runs_as_it_is():
    scope = {}
    exec("def forward(self, x): return self.act_fn(self.gate_proj(x)) * self.up_proj(x)", scope)
    original, patched = blocks(scope["forward"])
    assert_does_the_same(patched, original, hidden_states())
    assert not all_calls(patched, "activation")


def test_a_forward_that_is_replaced_later_is_followed(monkeypatch):
    original, patched = blocks(one_expression)
    assert_does_the_same(patched, original, hidden_states())
    monkeypatch.setattr(type(original), "forward", gate_read_later)
    assert_does_the_same(patched, original, hidden_states())
    assert kernel_calls(patched, "activation", "cpu") == (4, 0)


def test_private_names_closures_and_super(no_grad):
    offset = 0.25

    class Child(Mlp):
        def __init__(self):
            super().__init__()
            self.__scale = 3.0

        def forward(self, x):
            return self.act_fn(self.gate_proj(x)) * self.__scale * (super().forward(x) + offset)

    original, x = Child().to(BF16), hidden_states()
    expected = original(x)
    assert_same(patch_model(original)(x), expected)
    assert kernel_calls(original, "activation", "cpu") == (1, 0)
