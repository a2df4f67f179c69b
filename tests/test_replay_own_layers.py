"""Layers that users write themselves: replayed where that is safe, and always as stock."""

import copy
import gc
import warnings
import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from replaying import replayed_calls
from support import assert_same
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm import patch_model, report

pytestmark = pytest.mark.usefixtures("no_grad")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.count = nn.Linear(8, 8), 0

    def forward(self, x):
        return self.inner(x).relu() + x


class Counting(Layer):
    def forward(self, x):
        self.count += 1
        return self.inner(x) * self.count


class Branching(Layer):
    def forward(self, x):
        return self.inner(x) * 2 if x.sum() > 0 else self.inner(x) - 1


class InPlace(Layer):
    def forward(self, x):
        x += self.inner(x).relu()
        return x


class Prepared(Layer):
    def prepare(self):
        self.offset = torch.rand(8, device=self.inner.weight.device)

    def forward(self, x):
        y = self.inner(x).relu()
        self.prepare()
        y += self.offset
        return (y * x).sin()


class Viewing(Layer):
    def forward(self, x):
        y = self.inner(x).tanh()
        return y[:, :4], y[:, 2:], x[1:], self.inner.bias


@pytest.mark.parametrize(
    ("cls", "said"),
    [
        (Counting, "it changes `self.count`"),
        (Branching, "depends on the values"),
        (InPlace, "changes a tensor that others can see"),
        (Prepared, "draws random numbers"),
        (Viewing, "replayed x"),
    ],
)
def test_layers_of_the_users_own(cls, said, device):
    stock = nn.ModuleList([cls()]).to(device)
    patched, results = patch_model(copy.deepcopy(stock), replay=True), []
    for (layer,) in (stock, patched):
        torch.manual_seed(0)
        inputs = torch.randn(8, 2, 8, device=device).unbind()
        outputs = [layer(x) for x in map(torch.clone, inputs)]
        if cls is Viewing:
            outputs[-1][0].zero_()  # which shows in the view beside it
        results.append(outputs)
    assert_same(*results)
    assert said in report(patched).replay["0"]


class Hooked(Layer):
    """Its `gap` is one."""

    def __init__(self):
        super().__init__()
        self.gap, self.scale, self.notes = nn.Linear(8, 8), 1.0, [1.0]
        self.gap.register_forward_hook(lambda *_: None)


class AddsToWhatAGapGot(Hooked):
    def forward(self, x):
        hidden = self.inner(x).relu()
        hidden += self.gap(hidden)
        return self.gap(hidden.relu()) * self.scale + hidden


class Decaying(Hooked):
    def decay(self, x):
        self.count += 1
        self.scale = self.scale / 2 if self.count == 10 else self.scale

    def forward(self, x):
        y = self.inner(x) * self.scale
        self.decay(y)
        return y.sin() * self.scale


def note(notes, x):
    notes[0][0] = x.sum().item()


class Noting(Hooked):
    def forward(self, x):
        y = self.inner(x).sin() * self.notes[0]
        note((self.notes,), y)
        return y * self.notes[0]


class WithoutAutocast(Hooked):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            y = self.gap(x)
        return self.inner(y).relu()


class Attending(Layer):
    def forward(self, x):
        heads = self.inner(x).view(1, 2, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous()


class Splitting(Layer):
    def forward(self, x):
        first, _ = torch.tensor_split(self.inner(x).T, x[0].argmax()[None] + 1)
        return first.sum(0) / first.shape[0]


class Compiled(Layer):
    @torch.compile(backend="eager", fullgraph=True)
    def part(self, x):
        return self.inner(x).relu()

    def forward(self, x):
        return self.part(x).sin() + x


class PassesLocals(Layer):
    def forward(self, input):
        return self.inner(**{name: each for name, each in locals().items() if name != "self"}).sin()


@pytest.mark.parametrize(
    "cls", [AddsToWhatAGapGot, Decaying, Noting, WithoutAutocast, Attending, Splitting, Compiled, PassesLocals]
)
def test_hard_layers_through_changes(cls):
    stock = nn.ModuleList([cls()])
    patched, results = patch_model(copy.deepcopy(stock)), []
    for (layer,) in (stock, patched):
        inputs = torch.randn(16, 2, 8, generator=torch.Generator().manual_seed(0))
        outputs = [layer(x) for x in inputs[:12]]
        layer.scale = 3.0
        outputs.append(layer(inputs[12]))
        for x, context in ((inputs[13], torch.autocast("cpu")), (inputs[14], sdpa_kernel(SDPBackend.MATH))):
            with context:
                outputs.append(layer(x))
        results.append(outputs)
    assert_same(*results)
    assert bool(replayed_calls(patched)) == (cls in (WithoutAutocast, Attending)), report(patched)


class Ignoring(Layer):
    def forward(self, x, extra):
        return super().forward(x)


def test_unusual_arguments_and_a_tracer():
    layers, x, circle = patch_model(nn.ModuleList([layer := Ignoring()])), torch.randn(2, 8), {}
    circle["itself"] = circle
    for extra in (torch.eye(3).to_sparse_csc(), circle):
        for _ in range(6):
            assert_same(layer(x, extra), layer.inner(x).relu() + x)
    assert replayed_calls(layers)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        assert_same(torch.jit.trace(layer, (x, x))(x, x), layer(x, x))


class TidiesUp(Hooked):
    def forward(self, x):
        try:
            return self.gap(self.inner(x).relu()).sin()
        except KeyboardInterrupt:
            self.count += 1
            raise


def test_an_interrupt_in_a_gap_meets_the_layers_handler_and_leaves_nothing_behind():
    layers, given = patch_model(nn.ModuleList([TidiesUp()])), []

    def interrupt(module, args):
        given.append(weakref.ref(args[0]))
        if len(given) == 8:
            raise KeyboardInterrupt

    layers[0].gap.register_forward_pre_hook(interrupt)
    gc.disable()
    try:
        with suppress(KeyboardInterrupt):
            for _ in range(8):
                layers[0](torch.randn(2, 8))
        assert given[-1]() is None and layers[0].count == 1 and replayed_calls(layers)
    finally:
        gc.enable()
