"""Matrix products in a trace on a CPU give torch's bits, on our kernel or on torch's."""

import copy
import math
import pickle
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from replaying import generated, twins
from support import DTYPES, SMOLLM, all_calls, assert_same, run_python, tokens
from transformers import AutoModelForCausalLM

from hf_fastnorm import compare, patch_model, report
from hf_fastnorm.backends.cpu.products import product_loop
from hf_fastnorm.replay import linear

pytestmark = [
    pytest.mark.skipif(not product_loop(), reason="needs AVX2, and GCC's OpenMP"),
    pytest.mark.usefixtures("no_grad"),
]


@pytest.fixture(autouse=True)
def nothing_checked_yet():
    linear._known_under.cache_clear()


@pytest.fixture
def checked_at_once(monkeypatch):
    monkeypatch.setattr(linear, "CALLS_BEFORE_A_CHECK", 0)


@pytest.fixture
def torchs_own_dot(monkeypatch):
    """Without oneDNN, torch sums float16 in the same order on every processor."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def served(input, weight, bias=None, as_addmm=False):
    """Says whether our kernel ran, once the result has proved to be torch's."""
    call = linear.LinearCall(as_addmm, calls := Counter())
    expected = torch.addmm(bias, input, weight) if as_addmm else F.linear(input, weight, bias)
    assert_same(call(linear._known_now(), input, weight, bias), expected)
    return bool(calls["cpu"])


def placed(values, offset):
    """A copy that starts so many elements past a boundary."""
    return values.new_empty(values.numel() + offset)[offset:].view(values.shape).copy_(values)


def cancelling(rows, outputs, width, dtype):
    input, weight, columns = torch.randn(rows, width) ** 3, torch.randn(outputs, width), torch.randperm(width)
    pairs = columns[: width // 2], columns[width - width // 2 :]
    input[:, pairs[0]], weight[:, pairs[0]] = input[:, pairs[1]], -weight[:, pairs[1]]
    return input.to(dtype), weight.to(dtype), (torch.randn(outputs) / 2**14).to(dtype)


def test_random_products(checked_at_once):
    counts = Counter()

    @settings(max_examples=250)
    @given(
        st.sampled_from(DTYPES),
        st.integers(1, 8) | st.integers(1, 70),
        st.sampled_from([32, 64, 192, 200, 577]),
        st.sampled_from([64, 128, 384, 576, 1088, 100]),
        st.sampled_from([1, 2, 3, 8]),
        st.sampled_from(["plain", "batched", "no bias", "addmm", "transposed weight", "sliced", "transposed input"]),
        st.tuples(*[st.sampled_from([0, 0, 1, 4])] * 3),
    )
    def check(dtype, rows, outputs, width, thread_count, form, offsets):
        input, weight, bias = map(placed, cancelling(rows, outputs, width, dtype), offsets)
        arguments = {
            "plain": (input, weight, bias),
            "batched": (input[:, None], weight, bias),
            "no bias": (input[None], weight),
            "addmm": (input, placed(weight.T, offsets[1]), bias, True),
            "transposed weight": (input, weight.T.contiguous().T, bias),
            "sliced": (input.repeat(1, 2)[:, :width], weight.repeat(1, 2)[:, :width], bias),
            "transposed input": (input.T.contiguous().T, weight, bias),
        }
        with threads(thread_count):
            counts[served(*arguments[form])] += 1

    check()
    assert counts[True] > 20 and counts[False] > 20


def each_number_of_rows():
    """Gives how many calls our kernel served. The threads change between calls."""
    linear.CALLS_BEFORE_A_CHECK, count = 0, 0
    for dtype in DTYPES:
        input, weight, bias = cancelling(70, 192, 384, dtype)
        for rows in range(1, 71):
            for thread_count in (1, 2, 3, 8) if rows < 16 else (2,):
                with threads(thread_count):
                    count += served(input[:rows], weight, bias)
    return count


@pytest.mark.parametrize(
    "environment",
    [{}, {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}, {"MKL_CBWR": "AVX2"}],
    ids=["as it is", "as with AVX2", "MKL's AVX2"],
)
def test_each_number_of_rows(environment):
    code = f"import runpy; print(runpy.run_path({__file__!r})['each_number_of_rows']())"
    assert int(run_python(code, OMP_WAIT_POLICY="passive", **environment)) > 50


@pytest.mark.parametrize("uses_onednn", [True, False])
def test_special_values(dtype, uses_onednn, checked_at_once, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", uses_onednn)
    limits, count = torch.finfo(dtype), 0
    values = torch.tensor([math.inf, -math.inf, math.nan, -0.0, limits.tiny / 4, limits.tiny, limits.max, -limits.max])
    for flushes in (False, True):
        for rows in (1, 4):
            for value in values.to(dtype):
                for place in range(3):
                    given = cancelling(rows, 256, 192, dtype)
                    given[place].view(-1)[:: 1 if value == 0 else 37] = value
                    torch.set_flush_denormal(flushes)
                    try:
                        count += served(*given)
                    finally:
                        torch.set_flush_denormal(False)
    assert count > 40 or dtype == torch.float32 or uses_onednn  # otherwise the library decides


def test_a_subnormal_weight_is_left_to_torch(checked_at_once, torchs_own_dot):
    input, weight, _ = cancelling(1, 256, 192, torch.bfloat16)
    weight[40, 5], call = 1e-39, linear.LinearCall(False, calls := Counter())
    for _ in range(3):
        assert_same(call(linear._known_now(), input, weight), F.linear(input, weight))
    assert calls == {"original code: the kernel has given up, as it does on a subnormal number": 3}


def test_a_kind_of_call_is_checked_only_once_it_has_come_often(torchs_own_dot):
    given = cancelling(3, 288, 448, torch.float16)
    assert [served(*given) for _ in range(34)] == [False] * 32 + [True] * 2


def test_each_alignment_is_checked_by_itself(checked_at_once, torchs_own_dot, monkeypatch):
    def library(*given):  # as MKL may, it sums otherwise off a boundary
        return F.linear(*given) * (1 + any(each.data_ptr() % 64 for each in given))

    monkeypatch.setattr(linear._compat, "linear", library)
    given = cancelling(1, 256, 192, torch.float16)
    for offsets in ((0, 0, 0), (8, 0, 0), (0, 8, 0), (0, 0, 8)):
        call, moved = linear.LinearCall(False, calls := Counter()), [*map(placed, given, offsets)]
        assert_same(call(linear._known_now(), *moved), library(*moved))
        assert calls["cpu"] == (not any(offsets))


@pytest.mark.parametrize("place", range(3))
def test_operands_that_cannot_be_read_as_they_lie(place, checked_at_once, torchs_own_dot):
    given = [placed(each, 32) for each in cancelling(1, 256, 192, torch.float16)]
    assert served(*given) and served(*given[:2])
    assert not served(*given[:place], torch._neg_view(given[place]), *given[place + 1 :])
    call = linear.LinearCall(False, Counter())
    call(linear._known_now(), *given)
    given[place].untyped_storage().resize_(0)
    call._by_torch = lambda *_: "torch's error"
    assert call(linear._known_now(), *given) == "torch's error"


def test_a_setting_that_changes_during_a_check_decides_nothing(checked_at_once, monkeypatch):
    given, known = cancelling(4, 256, 192, torch.bfloat16), linear._known_now()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # as another thread may, in the middle of a play
    linear.LinearCall(False, Counter())(known, *given)
    assert not known.plans and served(*given)


def wide_twins(model_type="llama", dtype=torch.float16, **overrides):
    return twins(model_type, dtype=dtype, replay="auto", intermediate_size=512, vocab_size=384, **overrides)


def products_served(model):
    return all_calls(model, "linear")["cpu"]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"batch": 1}], ids=str)
def test_generating(model_type, options, torchs_own_dot):
    stock, patched = wide_twins(model_type)
    assert_same(generated(patched, 40, **options), generated(stock, 40, **options))
    assert products_served(patched) > 100 and "matrix products; " in report(patched).regions[""]
    assert report(patched).to_dict()["kernel_calls"] > products_served(patched)


def test_each_setting_takes_effect_at_the_next_call(dtype, checked_at_once, monkeypatch):
    stock, patched = wide_twins(dtype=dtype)

    def assert_alike():
        for _ in range(4):
            assert_same(patched(tokens(length=4)).logits, stock(tokens(length=4)).logits)

    assert_alike()
    for count in (2, 3, 8):
        with threads(count):
            assert_alike()
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike()
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        assert_alike()
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = "none"
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_alike()
    assert products_served(patched) or (dtype == torch.float32 and all_calls(patched, "linear"))


def test_it_can_be_left_out_and_never_raises_when_strict(torchs_own_dot):
    stock, _ = wide_twins()
    without = patch_model(copy.deepcopy(stock), fuse=("norm", "rotary"))
    strict = pickle.loads(pickle.dumps(patch_model(copy.deepcopy(stock), fuse="linear", strict=True)))
    for model in (without, strict):
        assert_same(generated(model, 30), generated(stock, 30))
    assert not all_calls(without, "linear") and len(all_calls(strict, "linear")) > 1 and products_served(strict)


def test_calls_with_gradients_stay_torchs(checked_at_once, torchs_own_dot):
    _, patched = wide_twins()
    with torch.enable_grad():
        for _ in range(5):
            patched(tokens())
    assert not all_calls(patched, "linear")


@pytest.mark.hub
@pytest.mark.parametrize("options", [{"do_sample": True}, {"num_beams": 4}], ids=str)
def test_real_weights(options, torchs_own_dot):
    model = patch_model(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float16))
    lengths = {"min_new_tokens": 40, "max_new_tokens": 40, "output_logits": True, "return_dict_in_generate": True}
    assert compare(model, lambda model: model.generate(tokens(batch=1), **lengths, **options).logits)
    assert products_served(model) > 211 * 20
