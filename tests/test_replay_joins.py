"""One layer's last segment runs with the next one's first, wherever nothing can see the tensor between them."""

import copy
import gc
import pickle
import traceback
import weakref

import pytest
import torch
from replaying import Race, assert_generate_alike, generated, layers, twins
from support import all_calls, assert_same, tokens
from torch import nn
from transformers.models.llama.modeling_llama import eager_attention_forward

from hf_fastnorm import patch_model, report
from hf_fastnorm.patching.patch import patch_of

pytestmark = pytest.mark.usefixtures("no_grad")


def joined_calls(model):
    return [layer["joined_calls"] for layer in layers(model) if layer["name"][-1].isdigit()]


def joined_in(model, work):
    """For each layer, whether the work joined it to the one before."""
    before = joined_calls(model)
    work()
    return [new > old for old, new in zip(before, joined_calls(model), strict=True)]


def race_of_four(device, **options):
    race = Race(*twins(device=device, num_hidden_layers=4, **options))
    assert joined_in(race.models[1], race.step) == [False, True, True, True]
    return race


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "mixtral"])
def test_decoders_are_joined(model_type, device):
    stock, patched = twins(model_type, device, torch.bfloat16, num_hidden_layers=3)
    assert joined_in(patched, lambda: assert_generate_alike(stock, patched)) == [False, True, True]
    assert f", {sum(joined_calls(patched))} joined to the layer before" in str(report(patched))


def test_auto_joins_only_on_a_gpu(device):
    stock, patched = twins(device=device, replay="auto")
    assert_generate_alike(stock, patched)
    assert any(joined_calls(patched)) == (device == "cuda")


def test_joined_regions_count_like_any_other(device):
    counts = []
    for replay in (False, True):
        _, patched = twins(device=device, replay=replay, num_hidden_layers=3)
        generated(patched)
        counts.append([all_calls(layer, kind) for layer in patched.model.layers for kind in ("norm", "activation")])
    assert counts[0] == counts[1] and any(joined_calls(patched))


def steer(module, args, output):
    output.data.mul_(1.5)


def steer_input(module, args):
    args[0].data.add_(0.25)


def wrap_forward(layer):
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs) * 2


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(steer),
        lambda layer: layer.register_forward_pre_hook(steer_input),
        wrap_forward,
    ],
    ids=["hook", "pre-hook", "wrapper"],
)
def test_a_layer_that_is_watched_is_joined_to_no_other(change, device):
    race = race_of_four(device)
    race.change(lambda model: change(model.model.layers[1]))
    assert joined_in(race.models[1], race.step) == [False, False, False, True]


def test_a_global_hook_sees_every_layers_result(device):
    race, seen = race_of_four(device), []
    with nn.modules.module.register_module_forward_hook(lambda module, args, output: seen.append(output)):
        race.step()
    tensors = [each for each in seen if torch.is_tensor(each)]
    assert_same(tensors[len(tensors) // 2 :], tensors[: len(tensors) // 2])
    assert joined_in(race.models[1], race.step) == [False, True, True, True]


@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("part", ["input_layernorm", "mlp.down_proj"])
def test_weights_that_move_or_change(at, part, device):
    def weight(model):
        return model.model.layers[at].get_submodule(part).weight

    race = race_of_four(device)
    race.change(lambda model: setattr(weight(model), "data", torch.randn_like(weight(model))))
    race.change(lambda model: weight(model).data.mul_(0.5))
    assert joined_in(race.models[1], race.step) == [False, True, True, True]


def test_layers_that_swap_places_or_come_twice(device):
    def reorder(model):
        first, second, third, _ = model.model.layers
        model.model.layers = nn.ModuleList([second, first, third, third])

    models = twins(device=device, num_hidden_layers=4)
    for change in (id, reorder):
        for model in models:
            change(model)
        for _ in range(6):
            assert_same(*(model(tokens(device), use_cache=False).logits for model in models))
    assert any(joined_calls(models[1]))


def test_a_change_that_turns_up_after_a_joined_segment(device):
    """The layer's own code then starts again, from the tensor that the joined segment made."""
    race = race_of_four(device)
    race.change(lambda model: setattr(model.model.layers[2].mlp, "act_fn", nn.Tanh()))
    assert "turned up after a gap" in report(race.models[1]).replay["model.layers.2"]


@pytest.mark.parametrize("at", [1, 3])
def test_an_error_in_a_last_segment_comes_from_the_layers_own_code(at, monkeypatch):
    race = race_of_four("cpu")
    layer = race.models[1].model.layers[at]

    def fail(*_):
        raise torch.OutOfMemoryError("in the test")

    for replayer in (patch_of(each).replayer for each in race.models[1].model.layers[at : at + 2]):
        for tape in (tape for tapes in replayer._tapes.values() for tape in tapes):
            if replayer is patch_of(layer).replayer:
                tape.segments[-1] = fail
            else:
                tape._joined.update(dict.fromkeys(tape._joined, fail))
    race.step(2)  # the layer's own code does not fail

    for tape in (tape for tapes in patch_of(layer).replayer._tapes.values() for tape in tapes):
        tape.segments[-1] = lambda *_: monkeypatch.setattr(layer.mlp, "forward", fail) or fail()
    with pytest.raises(torch.OutOfMemoryError) as error:
        race.decoders[1].step()
    assert "self.mlp(" in "".join(traceback.format_tb(error.tb)) and error.value.__context__ is None


def test_a_layers_attention_map_is_gone_when_the_next_one_is_made(monkeypatch):
    maps, alive = [], []

    def attention(*args, **kwargs):
        alive.append(any(each() is not None for each in maps))
        result = eager_attention_forward(*args, **kwargs)
        maps.append(weakref.ref(result[1]))
        return result

    monkeypatch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", attention)
    race = race_of_four("cpu", attn_implementation="eager")
    alive.clear()
    race.decoders[1].step()
    assert alive == [False] * 4


def test_copies_and_pickles_are_joined_too_and_a_deleted_model_goes(device):
    stock, patched = twins(device=device)
    assert_generate_alike(stock, patched)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert joined_in(other, lambda: assert_generate_alike(stock, other)) == [False, True]  # noqa: B023
    tapes = (
        tape for layer in patched.model.layers for each in patch_of(layer).replayer._tapes.values() for tape in each
    )
    references = [weakref.ref(each) for each in (*patched.parameters(), *tapes)]
    gc.disable()
    try:
        del patched
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(8, 8)

    def forward(self, x, scale=1.0):
        return self.inner(x).tanh() * scale + x


class HandingOn(Layer):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


class ScalingItsInput(Layer):
    def __call__(self, x, **kwargs):
        return super().__call__(x * 2, **kwargs)


class ChangingAnArgument(Layer):
    def __call__(self, x, **kwargs):
        return super().__call__(x, **{**kwargs, "scale": 3.0})


class LookingAtItsResult(Layer):
    def __call__(self, *args, **kwargs):
        result = super().__call__(*args, **kwargs)
        return -result if isinstance(result, torch.Tensor) else result


class Twice(Layer):
    def __call__(self, x, **kwargs):
        return super().__call__(super().__call__(x, **kwargs), **kwargs)


class Retrying(Layer):
    def __call__(self, *args, **kwargs):
        try:
            return super().__call__(*args, **kwargs)
        except torch.OutOfMemoryError:
            return args[0]


class Transposing(Layer):
    def forward(self, x, scale=1.0):
        return (self.inner(x).tanh() * scale).mT.contiguous().mT


class Plain(nn.Module):
    def __init__(self, cls=Layer, container=nn.ModuleList):
        super().__init__()
        self.layers, self.scales = container(cls() for _ in range(4)), [1.0, 2.0, 0.5, 1.5]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, scale=0.5)
        return x


class Numbered(Plain):
    def forward(self, x):
        for index, layer in enumerate(self.layers[:4]):
            x = layer(x, self.scales[index])
        return x


class Editing(Plain):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x.data.mul_(0.5)
        return x


class Measuring(Plain):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x, x.shape[-1])
        return x


class Calling(Plain):
    def bump(self):
        for layer in self.layers:
            layer.inner.weight.data.mul_(0.99)
        return 1.0

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, self.bump())
        return x


class Peeking(Plain):
    def __init__(self):
        super().__init__()
        self.peeked = []

    def forward(self, x):
        self.peeked[:] = [lambda: x]
        for layer in self.layers:
            x = layer(x)
        return x


class Staging:
    """Each item comes in the same buffer."""

    def __init__(self):
        self.buffer = torch.zeros(())

    def __getitem__(self, index):
        return self.buffer.fill_(index)


class Staged(Numbered):
    def __init__(self):
        super().__init__()
        self.scales = Staging()

    def _apply(self, function):
        self.scales.buffer = function(self.scales.buffer)
        return super()._apply(function)


class WithProperty(Calling):
    scale = property(Calling.bump)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x, self.scale)
        return x


class AskingItsLayers(Plain):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x, layer.inner.in_features)
        return x


class Streaming(nn.ModuleList):
    def __iter__(self):
        for layer in super().__iter__():
            yield layer
            layer.inner.weight.data.neg_()


@pytest.mark.parametrize(
    ("make", "is_joined"),
    [
        (Plain, True),
        (AskingItsLayers, True),
        (Numbered, True),
        (lambda: Plain(HandingOn), True),
        *((cls, False) for cls in (Editing, Measuring, Calling, Peeking, Staged, WithProperty)),
        *(
            (lambda cls=cls: Plain(cls), False)
            for cls in (ScalingItsInput, ChangingAnArgument, LookingAtItsResult, Twice, Retrying)
        ),
        (lambda: Plain(container=Streaming), False),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_loops_and_layers_of_the_users_own(make, is_joined, mode, device):
    stock = make().to(device)
    patched = patch_model(copy.deepcopy(stock), replay=True)
    with mode():
        for x in torch.randn(12, 2, 8, device=device):
            assert_same(patched(x.clone()), stock(x.clone()))
    assert all("replayed" in layer["calls"] for layer in layers(patched))
    # Layers without gaps are joined in pairs.
    assert [bool(each) for each in joined_calls(patched)][1::2] == [is_joined] * 2


def test_a_result_with_other_strides_than_the_input_is_not_joined(device):
    stock = Plain(Transposing).to(device)
    patched = patch_model(copy.deepcopy(stock), replay=True)
    for x in torch.randn(12, 2, 8, device=device):
        assert_same(patched(x.clone()), stock(x.clone()))
    assert joined_in(patched, lambda: patched(x.clone())) == [False, False, True, False]


class BehindAGap(Layer):
    def __init__(self):
        super().__init__()
        self.inner.register_forward_hook(lambda *_: None)

    def forward(self, x, scale=1.0):
        return self.inner(x).tanh() * scale


def test_a_layer_whose_guards_never_see_its_input_is_not_joined(device):
    """Its input may come with any strides, so it cannot tell the next layer's guard those of its result."""
    stock = Plain().to(device)
    stock.layers[0] = BehindAGap().to(device)
    patched = patch_model(copy.deepcopy(stock), replay=True)
    for x in torch.randn(12, 2, 8, device=device):
        assert_same(patched(x.clone()), stock(x.clone()))
    assert joined_in(patched, lambda: patched(x.clone())) == [False, False, True, False]
