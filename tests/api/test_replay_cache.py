"""The user's cache stays stock's, whatever is done to it between steps."""

import copy
import sys

import pytest
import torch
from replaying import Race, twins, without_python
from support import assert_same
from transformers import DynamicCache

pytestmark = pytest.mark.usefixtures("no_grad")


def contents(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def edit(decoder):
    for keys, values in contents(decoder.cache):
        keys[:, :, 1].zero_()
        values.mul_(0.5)


def drop_every_other(decoder):
    for layer in decoder.cache.layers:
        layer.keys, layer.values = layer.keys[:, :, ::2], layer.values[:, :, ::2]


def keep_one_row(decoder):
    decoder.cache.batch_select_indices(torch.tensor([1], device=decoder.model.device))
    decoder.batch = 1


EDITS = {
    "cropped": lambda decoder: decoder.cache.crop(-5),
    "reordered": lambda decoder: decoder.cache.reorder_cache(torch.tensor([1, 0], device=decoder.model.device)),
    "deep-copied": lambda decoder: setattr(decoder, "cache", copy.deepcopy(decoder.cache)),
    "edited in place": edit,
    "swapped": lambda decoder: decoder.restart(),
    "strided": drop_every_other,
    "one row kept": keep_one_row,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_steps(name, device):
    race = Race(*twins(device=device))
    old = [contents(decoder.cache) for decoder in race.decoders]
    for decoder in race.decoders:
        EDITS[name](decoder)
    for _ in range(4):
        expected = race.decoders[0].step().logits
        with without_python():
            actual = race.decoders[1].step().logits
        assert_same(actual, expected)
        assert_same(*(contents(decoder.cache) for decoder in race.decoders))
    assert_same(*old)


def test_a_sliding_window_keeps_its_views_and_its_count(device):
    race = Race(*twins("mistral", device, sliding_window=20))
    for _ in range(24):
        race.step()
        stock, patched = (decoder.cache.layers[1] for decoder in race.decoders)
        assert_same(patched.keys, stock.keys)
        assert patched.keys.storage_offset() == stock.keys.storage_offset()
        assert patched.get_seq_length() == stock.get_seq_length() and type(patched.get_seq_length()) is int
    with without_python():
        race.decoders[1].step()


def test_one_layer_object_in_two_places(device):
    race = Race(*twins(device=device))
    for decoder in race.decoders:
        decoder.cache.layers[1] = decoder.cache.layers[0]
    race.step(8)


class Halving(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys, values / 2, *args, **kwargs)


class Peeking(DynamicCache):
    def update(self, *args, **kwargs):
        self.queries = sys._getframe(1).f_locals["query_states"]
        return super().update(*args, **kwargs)


@pytest.mark.parametrize("cls", [Halving, Peeking])
def test_a_subclass_with_its_own_update(cls, device):
    race = Race(*twins(device=device))
    for decoder in race.decoders:
        decoder.cache.__class__ = cls
    race.step(4)
    race.settle()
    assert_same(*(getattr(decoder.cache, "queries", contents(decoder.cache)) for decoder in race.decoders))
