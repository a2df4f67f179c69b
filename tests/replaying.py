"""What the tests of replay share."""

import copy
import sys
from collections import Counter
from contextlib import contextmanager

import torch
from support import assert_same, small_model, tokens

from hf_fastnorm import patch_model, report


def twins(model_type="llama", device="cpu", dtype=torch.float32, replay=True, **overrides):
    """An unpatched model and a patched copy."""
    stock = small_model(model_type, dtype, device, **overrides)
    return stock, patch_model(copy.deepcopy(stock), replay=replay)


def layers(model):
    return report(model).to_dict()["replay"]["layers"]


def layer_calls(model):
    return sum((Counter(layer["calls"]) for layer in layers(model)), Counter())


def replayed_calls(model):
    """Of layers, whole or in parts."""
    return report(model).to_dict()["replay"]["replayed_calls"]


def units(model):
    """The names of the modules whose traces hold the layers. The model's own is ""."""
    return {layer["unit"] for layer in layers(model)}


def gaps(model):
    return {gap for layer in layers(model) for gap in layer["gaps"]}


def graphs(model):
    return max(layer["graphs"] for layer in layers(model))


@contextmanager
def replaying(model):
    """A layer is replayed, and on a GPU through graphs."""
    before = replayed_calls(model)
    yield
    assert replayed_calls(model) > before, report(model)
    assert graphs(model) or not next(model.parameters()).is_cuda, report(model)


@contextmanager
def python_calls(function):
    """Gives a list that gains an item whenever the function's own Python runs."""
    calls, code, before = [], function.__code__, sys.getprofile()
    place = code.co_filename, code.co_firstlineno

    def profile(frame, event, _):
        if event == "call" and (frame.f_code.co_filename, frame.f_code.co_firstlineno) == place:
            calls.append(None)

    sys.setprofile(profile)
    try:
        yield calls
    finally:
        sys.setprofile(before)


@contextmanager
def without_python():
    """No projection runs its Python."""
    with python_calls(torch.nn.Linear.forward) as calls:
        yield
    assert not calls


def generated(model, count=10, batch=2, **options):
    """Each step's logits, and then the tokens."""
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    settings = {**lengths, "input_ids": tokens(model.device, batch), "do_sample": False, "pad_token_id": 0, **options}
    result = model.generate(**settings, output_logits=True, return_dict_in_generate=True)
    return (*result.logits, result.sequences)


def assert_generate_alike(stock, patched, **options):
    with replaying(patched):
        assert_same(generated(patched, **options), generated(stock, **options))


def cache_of(output):
    return output["cache"] if "cache" in output else output["past_key_values"]


class Decoder:
    """A hand-written decoding loop."""

    def __init__(self, model, batch=2):
        self.model, self.batch, self.steps = model, batch, 0
        self.restart()

    @torch.no_grad()
    def restart(self):
        output = self.model(tokens(self.model.device, self.batch), use_cache=True)
        self.keyword, self.cache = "cache" if "cache" in output else "past_key_values", cache_of(output)

    @torch.no_grad()
    def step(self, **options):
        self.steps += 1
        token = torch.full((self.batch, 1), 3 + self.steps % 20, device=self.model.device)
        return self.model(token, use_cache=True, **{self.keyword: self.cache}, **options)


class Race:
    """Two decoding loops in step, whose logits must agree. It begins once the patched one is replayed."""

    def __init__(self, stock, patched):
        self.models, self.decoders = (stock, patched), (Decoder(stock), Decoder(patched))
        self.settle()

    def step(self, count=1):
        for _ in range(count):
            expected, actual = (each.step().logits for each in self.decoders)
            assert_same(actual, expected)

    def settle(self):
        with replaying(self.models[1]):
            self.step(8)

    def change(self, change, restart=False):
        """The very next step must follow the change, and replay must come back."""
        for decoder in self.decoders:
            torch.manual_seed(1)
            change(decoder.model)
            if restart:
                decoder.restart()
        self.step()
        self.settle()
