"""Which lengths attention pads, and how that is found and kept."""

import pytest
import torch
import torch.nn.functional as F
from replaying import replaying, twins
from support import assert_same, tokens

from hf_fastnorm.cli import main
from hf_fastnorm.cli.sweep import FORMS, SweepCase, differs, kind_for
from hf_fastnorm.errors import Declined, NotNow
from hf_fastnorm.replay.attention import buckets, comparison, padding
from hf_fastnorm.replay.attention.kinds import Geometry

pytestmark = pytest.mark.usefixtures("no_grad")


def kind(form="step", device="cpu", dtype="float32"):
    return kind_for(SweepCase("", form, "smollm2", dtype, 2), torch.device(device))


def ends(found):
    return sorted((each.first, each.end) for each in found)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.empty(2, 3, n, 8),
        lambda n: torch.empty(1, n, 1, 8).transpose(1, 2),
        lambda n: torch.empty(2, n, 3, 24).transpose(1, 2)[..., 8:16],
        lambda n: torch.empty(2, 1, n, 8).expand(2, 4, n, 8),
    ],
)
def test_a_layout_holds_at_other_lengths(make):
    for length in (2, 3, 8, 24):
        assert Geometry.of(make(length), [2]).at(37) == (make(37).shape, make(37).stride())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_padded_rightly(form, fake_attention):
    assert ends(buckets.buckets_in(kind(form), 2, 128)) == [(2, 128)]


@pytest.mark.parametrize("boundaries", [[32], [2], [126], [32, 64, 120]])
def test_the_search_finds_where_the_bits_change(boundaries, fake_attention):
    fake_attention.class_of = lambda length: sum(length > each for each in boundaries)
    expected = [(low + 1, high) for low, high in zip([1, *boundaries], [*boundaries, 128], strict=True)]
    assert ends(buckets.buckets_in(kind(), 2, 128)) == [(low, high) for low, high in expected if low < high]


def test_buckets_are_kept_on_disk_and_by_torchs_settings(fake_attention):
    fake_attention.class_of = lambda length: length > 32
    assert buckets.buckets_for(kind()).at(20, is_growing=True).end == 32
    buckets._shared.cache_clear()
    fake_attention.ends.clear()
    assert buckets.buckets_for(kind()).at(40, is_growing=False).end == 128 and not fake_attention.ends
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), pytest.raises(NotNow):
        buckets.buckets_for(kind()).at(40, is_growing=False)


def test_a_search_waits_for_a_third_length(fake_attention):
    found = buckets.buckets_for(kind("encoder"))
    for length in (9, 9, 9, 20):
        with pytest.raises(NotNow):
            found.at(length, is_growing=False)
    assert not fake_attention.ends and found.at(30, is_growing=False).end == 128


def test_a_check_that_raises_means_no_buckets(fake_attention):
    fake_attention.class_of = lambda length: 1 // 0
    with pytest.raises(Declined, match="could not be checked"):
        buckets.buckets_for(kind()).at(9, is_growing=True)


def test_a_search_that_ran_out_of_memory_is_tried_again(fake_attention, monkeypatch):
    def no_memory(length):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(buckets, "PAUSE", 1)
    found = buckets.buckets_for(kind())
    for fake_attention.class_of in (no_memory, lambda length: 0):
        with pytest.raises(NotNow, match="no memory"):
            found.at(9, is_growing=True)
    assert found.at(9, is_growing=True).end == 128


def test_noise_in_torchs_own_call_is_told_from_a_difference():
    turns = iter(range(1000))
    noisy, places = lambda: torch.tensor([1.0, next(turns) % 3 == 0]), torch.tensor([True, True])
    assert comparison._is_torchs_own_noise(noisy, lambda: torch.tensor([1.0, 1.0]), places)
    assert not comparison._is_torchs_own_noise(noisy, lambda: torch.tensor([1.0, 2.0]), places)


def test_cudnn_is_padded_only_where_it_has_been_swept(fake_attention, monkeypatch):
    found = kind()
    monkeypatch.undo()
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (10, 0))
    assert "not been swept" in buckets.objection(found)


@pytest.mark.parametrize("model_type", ["bert", "llama"])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_prompts_and_encoders(model_type, padded, where, request, monkeypatch):
    if where == "cpu":
        request.getfixturevalue("fake_attention")
    elif torch.cuda.get_device_capability() not in buckets.SWEPT:
        pytest.skip("cuDNN is not padded on this GPU")
    stock, patched = twins(model_type, where, torch.float32 if where == "cpu" else torch.bfloat16, hidden_size=256)
    lengths, attend = set(), padding.torch_attention
    monkeypatch.setattr(padding, "torch_attention", lambda *args: lengths.add(args[1].shape[2]) or attend(*args))
    with replaying(patched):
        for length in (9, 9, 9, 10, 11, 12, 12, 12, 2, 32, 33, 127, 128, 129, 130, 131, 256, 131, 131):
            ids = tokens(where, length=length)
            mask = torch.ones_like(ids)
            mask[0, : length // 2] = not padded
            assert_same(patched(ids, attention_mask=mask)[0], stock(ids, attention_mask=mask)[0])
    assert {128, 256} <= lengths


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_comparison_sees_another_order_of_summing(dtype, monkeypatch):
    def with_keys_shuffled(query, keys, values, bias, options):  # swapping neighbours would change no sum
        order = torch.arange(keys.shape[2], device="cuda") * 37 % keys.shape[2]
        return F.scaled_dot_product_attention(
            query, keys[:, :, order], values[:, :, order], bias[..., order], **options._asdict()
        )

    found = buckets.buckets_in(kind("step-folded", "cuda", dtype), 100, 128)[0].kind
    assert comparison.result_if_equal(found, 100, 128)
    monkeypatch.setattr(padding, "torch_attention", with_keys_shuffled)
    assert not comparison.result_if_equal(found, 100, 128)


@pytest.mark.gpu
def test_the_sweep(capsys):
    few = "--heads qwen3 --forms step --dtypes bfloat16 --batches 1 --longest 256 --every 50 --processes 1"
    assert main(["sweep", *few.split()]) == 0
    assert capsys.readouterr().out.count("compared, 0 differ") == 2


def test_the_sweep_tells_a_hole_from_a_result_that_torch_seldom_gives(fake_attention, monkeypatch):
    bucket = buckets.buckets_in(kind(), 2, 128)[0]
    fake_attention.class_of = lambda length: length == 50
    assert [differs(bucket, length) for length in (49, 50, 51)] == [False, True, False]

    repetitions_agree = iter([False] * 3)
    monkeypatch.setattr(comparison, "_is_torchs_own_noise", lambda *_: next(repetitions_agree, True))
    assert not differs(bucket, 50)


def test_the_sweep_needs_a_gpu(capsys):
    assert main(["sweep", "--device", "cpu"]) == 2 and "needs a CUDA GPU" in capsys.readouterr().err
