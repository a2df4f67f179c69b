"""Layers that users write themselves: replayed where that is safe, and always as stock."""

import copy
import functools
import importlib
import logging
import sys
import threading
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from replaying import replayed_calls
from support import assert_same, jit_trace
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_fastnorm import patch_model, report

pytestmark = pytest.mark.usefixtures("no_grad")


class Layer(nn.Module):
    """Its `forward` is the given function, of itself, its input and its projection's output."""

    def __init__(self, rest):
        super().__init__()
        self.inner, self.rest, self.count, self.scale, self.kept, self.table = nn.Linear(8, 8), rest, 0, 1.0, [], {}
        self.register_buffer("total", torch.zeros(8))

    def forward(self, x):
        return self.rest(self, x, self.inner(x).tanh())


def pair(rest, device="cpu"):
    stock = Layer(rest).to(device)
    return stock, patch_model(copy.deepcopy(stock), replay=True)


def state(layer, x):
    return x, layer.total, layer.kept, [*layer.table.values()], torch.tensor([layer.count, layer.scale])


ROWS = [4, 4, 4, 4, 4, 4, 5, 2, 8, 1, 3, 3, 3, 7, 0, 4, 9, 4]


def run_both(rest, device):
    """Gives the patched layer, once results, inputs and state have agreed at each call."""
    layers = pair(rest, device)
    for turn, rows in enumerate(ROWS):
        outcomes = []
        for layer in layers:
            torch.manual_seed(turn)
            x = torch.randn(rows, 8, device=device)
            try:
                outcomes.append((layer(x), state(layer, x), torch.rand(1, device=device)))
            except (RuntimeError, IndexError, ValueError, ZeroDivisionError, AssertionError) as error:
                outcomes.append((torch.tensor([*map(ord, repr(error))]), state(layer, x)))
        assert_same(*outcomes)
    return layers[1]


def count(self, x, y):
    self.count += 1
    return y * self.count


def keep(self, x, y):
    self.kept.append(y)
    self.table["last"] = y + 1
    return y * self.table["last"]


def push_and_pop(self, x, y):
    self.kept.append(y)
    return self.kept.pop() * 2


def accumulate(self, x, y):
    self.total += y.sum(0)
    return y * self.total


def add_in_place(self, x, y):
    x += y
    return x


def write_through_a_reshape(self, x, y):
    x.T.reshape(-1)[::2] = 1.0  # a copy, except for one row
    return x * y


def halve_or_pad(self, x, y):
    try:
        return y.view(2, -1, 8).sum(0)
    except RuntimeError:
        return y + 1


def assert_few(self, x, y):
    self.count += 1
    assert len(x) < 8, f"{len(x)} rows"
    return y + x


def without_autocast(self, x, y):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = self.inner(y)
        with torch.autocast(x.device.type, enabled=False):
            return self.inner(y.float()) + y


@dataclass
class Pair:
    first: torch.Tensor
    rest: list


def through_an_object(self, x, y):
    made = Pair(y, [x])
    made.rest += [made.first * 2]
    return made.rest


@functools.lru_cache
def factor(width):
    return width**-0.5


REPLAYED = {
    "a counter": count,
    "kept results": keep,
    "a list that is pushed and popped": push_and_pop,
    "an input that is written": add_in_place,
    "an in-place ReLU": lambda self, x, y: y + self.inner(F.relu(x, inplace=True)),
    "a write that reaches the input at one shape": write_through_a_reshape,
    "an error at some sizes that it handles": halve_or_pad,
    "an assertion": assert_few,
    "autocast": without_autocast,
    "an object of its own": through_an_object,
    "a cached function": lambda self, x, y: y * factor(x.shape[-1]),
    "views": lambda self, x, y: (y[:, :4], y[:, 2:], x[1:], self.inner.bias),
    "a branch on a value": lambda self, x, y: y * 2 if x.abs().sum() > 16 else y - 1,
    "a branch on a size": lambda self, x, y: y * 2 if x.shape[0] % 2 else y - 1,
    "arithmetic on sizes": lambda self, x, y: y[: max(len(x) - 2, 1)] / (x.numel() / 3 + 1) ** 0.5,
    "a division by a size": lambda self, x, y: y * (12 // (len(x) - 3)),
    "a loop over a size": lambda self, x, y: sum((y[row] for row in range(len(x))), self.total),
    "a loop over rows": lambda self, x, y: sum(y, self.total),
    "chunks": lambda self, x, y: torch.cat([part.cumsum(0) for part in F.pad(y, (0, 0, 0, -len(y) % 4)).split(4)]),
    "a squeeze": lambda self, x, y: y.squeeze(0) * y.squeeze(0).ndim,
    "a split": lambda self, x, y: y * len(y.split(2)),
    "strides": lambda self, x, y: y * (y.T.contiguous() is y.T) * y.T.is_contiguous() * y.T.contiguous().stride(0),
    "a size compared with a float": lambda self, x, y: y * 2 if len(x) == 8 / 2 else y,
}


@pytest.mark.parametrize("name", REPLAYED)
def test_what_a_trace_can_hold(name, device):
    layer = run_both(REPLAYED[name], device)
    assert replayed_calls(layer) >= 3, report(layer)


def bare_except(self, x, y):
    try:
        return y * len(",".join(self.kept))
    except:  # noqa: E722
        return y


def catch_a_proxys_error(self, x, y):
    with suppress(Exception):
        list.append(self.kept, y)
    return y + x


def tag(self, x, y):
    y.gain = 0.5
    return y * y.gain


def return_a_view_of_what_it_wrote(self, x, y):
    return x.add_(y)[:2]


COMPILED = torch.compile(lambda y: y.relu(), backend="eager", fullgraph=True)
LEFT_ALONE = {
    "random numbers": (lambda self, x, y: y + torch.rand_like(y), "draws random numbers"),
    "a value": (lambda self, x, y: y * x.sum().item(), "depends on the values"),
    "a shape from values": (lambda self, x, y: y[x > 0] * 2, "goes by the values"),
    "sections from values": (
        lambda self, x, y: y.T.tensor_split(x.sum().long()[None] % 4 + 1),
        "depends on the values",
    ),
    "a changed weight": (lambda self, x, y: y * self.inner.bias.mul_(0.9), "writes into `self.inner.bias`"),
    "a buffer that is written": (accumulate, "writes into `self.total`"),
    "its locals": (lambda self, x, y: y * len(locals()), "calls `locals`"),
    "a compiled function": (lambda self, x, y: COMPILED(y) + x, ""),
    "a bare except": (bare_except, "bare `except`"),
    "a proxy's error that it catches": (catch_a_proxys_error, "TypeError"),
    "an attribute on a tensor": (tag, "changes `a tensor.gain`"),
    "a view of what it wrote": (return_a_view_of_what_it_wrote, "hands on a view"),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_no_trace_can_hold(name, device):
    rest, words = LEFT_ALONE[name]
    layer = run_both(rest, device)
    assert not replayed_calls(layer) and words in report(layer).replay[""]


def test_two_arguments_that_come_to_share_memory(device):
    class Writing(Layer):
        def forward(self, x, other):
            x += self.inner(x).tanh()
            return other * 2

    stock = Writing(None).to(device)
    patched = patch_model(copy.deepcopy(stock))
    for turn in range(10):
        results = []
        for layer in (stock, patched):
            x = torch.ones(2, 8, device=device)
            results.append((layer(x, x + 1 if turn < 8 else x if turn == 8 else x.view(2, 8)), x))
        assert_same(*results)
    assert replayed_calls(patched) == 5


def test_each_effect_on_the_world_comes_as_often_as_in_stock(device, capsys, caplog):
    def noisy(self, x, y):
        print("printed")
        logging.getLogger("layer").warning("logged")
        warnings.warn("warned", stacklevel=1)
        return y + x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_both(noisy, device)
    assert capsys.readouterr().out.count("printed") == caplog.text.count("logged") == len(caught) == 2 * len(ROWS)


@pytest.mark.parametrize("is_filtered", [False, True])
def test_an_operation_that_warns_at_some_sizes(is_filtered, device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if is_filtered:
            warnings.filterwarnings("ignore", module=__name__)
        layer = run_both(lambda self, x, y: y + x.var(0).nan_to_num(), device)
    assert [each.filename for each in caught] == [__file__] * (0 if is_filtered else 4) and replayed_calls(layer)


def test_a_forward_that_warns_its_caller_names_the_line_that_stock_does():
    class Deprecated(Layer):
        def forward(self, x):
            warnings.warn("deprecated", FutureWarning, stacklevel=2)
            return super().forward(x)

    stock = Deprecated(count)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in (stock, patch_model(copy.deepcopy(stock))):
            for mode in (torch.enable_grad, *[torch.no_grad] * 5):
                with mode():
                    layer(torch.randn(2, 8))
    assert len(caught) == 12 and len({(each.filename, each.lineno) for each in caught}) == 1


def test_an_autocast_that_warns_does_so_at_each_call():
    def unsupported(self, x, y):
        with torch.autocast("cpu", torch.float64):
            return y * x

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run_both(unsupported, "cpu")
    assert len(caught) == 2 * len(ROWS)


def test_dropout_that_is_first_met_on_no_rows():
    layers = pair(lambda self, x, y: F.dropout(y, 0.5) + x)
    for rows in (0, 0, 0, 0, 4):
        x, results = torch.randn(rows, 8), []
        for layer in layers:
            torch.manual_seed(0)
            results.append(layer(x))
        assert_same(*results)


def test_a_refusal_that_came_of_one_size_ends():
    layers = pair(lambda self, x, y: y * (x.sum().item() if len(x) == 9 else 2) + x)
    for rows in [9] * 3 + [4] * 270:
        x = torch.randn(rows, 8)
        assert_same(*(layer(x) for layer in layers))
    assert replayed_calls(layers[1])


def test_a_large_argument_is_not_copied_for_a_write():
    (_, layer), x = pair(add_in_place), torch.randn(1 << 13, 8)
    for _ in range(6):
        layer(x)
    assert "too large to copy" in report(layer).replay[""] and not replayed_calls(layer)


@pytest.mark.parametrize("place", ["count", "table", "kept"])
def test_threads_lose_no_count(place):
    def tick(self, x, y):
        if place == "count":
            self.count += 1
        else:
            getattr(self, place)[0] += 1
        return self.inner(self.inner(y).tanh()).tanh()

    def work():
        with torch.no_grad():
            for _ in range(50):
                layer(torch.ones(2, 8))

    _, layer = pair(tick)
    layer.table[0], layer.kept = 0, [0]
    work()
    threads = [threading.Thread(target=work) for _ in range(3)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(10)  # so that threads take turns only inside torch, where stock loses no count either
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert layer.count + layer.table[0] + layer.kept[0] == 200 and replayed_calls(layer) >= 47


def test_modes_around_a_call():
    def attend(self, x, y):
        heads = (y * self.scale).view(1, 2, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).contiguous()

    layers, x = pair(attend), torch.randn(2, 8)
    for mode in (
        nullcontext,
        lambda: torch.autocast("cpu"),
        lambda: sdpa_kernel(SDPBackend.MATH),
        torch.inference_mode,
    ):
        before = replayed_calls(layers[1])
        with mode():
            for _ in range(5):
                assert_same(*(layer(x) for layer in layers))
        assert replayed_calls(layers[1]) > before


def test_unusual_arguments_and_a_tracer():
    class Ignoring(Layer):
        def forward(self, x, extra):
            return self.inner(x).relu() + x

    layer, x, circle = patch_model(Ignoring(None)), torch.randn(2, 8), {}
    circle["itself"] = circle
    for extra in (circle, torch.eye(3).to_sparse_csc(), x, torch.nested.nested_tensor([x], layout=torch.jagged)):
        for _ in range(6):
            assert_same(layer(x, extra), layer.inner(x).relu() + x)
    assert replayed_calls(layer)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit._trace.TracerWarning)
        assert_same(jit_trace(layer, (x, x))(x, x), layer(x, x))


def test_a_debugger_that_shows_variables_keeps_running():
    def show(frame, event, argument):
        if frame.f_code.co_filename == __file__:
            repr(frame.f_locals.get("x"))

    (_, layer), before = pair(count), sys.gettrace()
    sys.settrace(show)
    try:
        for _ in range(6):
            layer(torch.randn(2, 8))
        assert sys.gettrace() is show and layer.count == 6
    finally:
        sys.settrace(before)
    assert replayed_calls(layer)


@pytest.mark.parametrize("terms", [2, 300])
def test_a_layer_whose_source_file_has_changed(terms, tmp_path, monkeypatch):
    name = f"long_sum_{terms}"
    (tmp_path / f"{name}.py").write_text(f"def rest(self, x, y):\n    return y{' + x' * terms}\n")
    monkeypatch.syspath_prepend(tmp_path)
    rest = importlib.import_module(name).rest
    (tmp_path / f"{name}.py").write_text("# to do\n")
    assert replayed_calls(run_both(rest, "cpu"))


def test_branches_that_keep_changing_end_the_replay():
    def by_signs(self, x, y):
        for column in range(8):
            y = self.inner(y)
            y = y + 1 if x[0, column] > 0 else y
        return y

    layers = pair(by_signs)
    for x in torch.randn(200, 2, 8):
        assert_same(*(layer(x) for layer in layers))
    assert "change from call to call x1" in report(layers[1]).replay[""]


def test_a_module_that_does_too_little_is_not_replayed_but_what_it_is_given_later_is():
    stock, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8)
    patched = patch_model(copy.deepcopy(stock))
    for _ in range(10):
        assert_same(patched(x), stock(x))
    assert "too little for a replay to gain x8" in report(patched).replay[""]
    stock.append(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    patch_model(patched.append(copy.deepcopy(stock[1])))
    for _ in range(10):
        assert_same(patched(x), stock(x))
    assert replayed_calls(patched)


def test_a_module_that_only_wraps_a_norm_keeps_its_kernel():
    stock, x = nn.Sequential(nn.LayerNorm(8)), torch.randn(2, 8)
    patched = patch_model(copy.deepcopy(stock))
    for _ in range(10):
        assert_same(patched(x), stock(x))
    assert report(patched).to_dict()["kernel_calls"] == 10 and not replayed_calls(patched)
