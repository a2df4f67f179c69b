"""`ops.cross_entropy` and `ops.token_log_probs`, and the kernel and the pieces behind them."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from language_models import PIECES
from support import assert_same, randn, run_python, served_by
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hf_fastnorm import direct, loss, ops
from hf_fastnorm.backends.cuda import log_softmax, nvrtc
from hf_fastnorm.loss import pieces
from hf_fastnorm.runtime.planner import Options

WIDE = 32000
ARCHITECTURES = ["sm_75", "sm_75", "sm_80", "sm_90", "sm_100"]
FORMATS = [(torch.float32,) * 2] + [(a, b) for a in (torch.float16, torch.bfloat16) for b in (a, torch.float32)]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "CPU_PIECE", 1)
    monkeypatch.setattr(pieces, "DEVICE_PIECE", 1)


def eager_cross_entropy(logits, target, **options):
    return F.cross_entropy(logits.float(), target, **options)


def eager_log_probs(logits, target):
    return logits.float().log_softmax(-1).gather(-1, target.unsqueeze(-1)).squeeze(-1)


def unwidened(logits, target, **options):
    """As masked and sequence-to-sequence models call it."""
    return loss.cross_entropy(
        logits, target, -100, options["reduction"], False, loss.LossTally(Options(), direct.calls)
    )


def way(device, width=WIDE):
    return "cuda" if device == "cuda" and width >= 24576 else PIECES


def sample(rows=19, width=WIDE, dtype=torch.bfloat16, device="cpu"):
    return randn(rows, width, dtype=dtype, device=device), torch.randint(width, (rows,), device=device)


def differentiated(function, logits, target, view=lambda each: each, **options):
    """The result and the gradient. The logits are an intermediate result that nobody keeps, as a head's are."""
    leaf = logits.clone().requires_grad_()
    result = function(view(leaf * 1), target, **options)
    grad = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(result)
    grad.view(-1)[1:3] = torch.tensor([0.0, -0.0])[: max(0, grad.numel() - 1)]
    result.backward(grad)
    return result.detach(), leaf.grad


def check(ours, eager, logits, target, label, **options):
    with served_by(label, 2):
        actual = differentiated(ours, logits, target, **options)
    assert_same(actual, differentiated(eager, logits, target, **options))


@pytest.mark.parametrize("width", [2, 7, 1000, 1025, 9000, 12001, 24576, 30522, WIDE, 50257])
def test_widths(width, dtype, device):
    logits, target = sample(19, width, dtype, device)
    target[:2] = torch.tensor([0, width - 1])
    check(ops.token_log_probs, eager_log_probs, logits, target, way(device, width))
    target[4::5] = -100
    for reduction in ("mean", "sum", "none"):
        check(ops.cross_entropy, eager_cross_entropy, logits, target, way(device, width), reduction=reduction)
        check(unwidened, F.cross_entropy, logits, target, way(device, width), reduction=reduction)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [12288, 12289, 16384, 49152, 128256, 151936, 256000, 262144, 262147])
def test_the_kernel_at_many_rows(width, dtype):
    logits, target = sample(1100, width, dtype, "cuda")
    check(ops.cross_entropy, eager_cross_entropy, logits, target, "cuda")
    label = "cuda" if width * dtype.itemsize >= 49152 else PIECES
    check(unwidened, F.cross_entropy, logits, target, label, reduction="none")


@pytest.mark.gpu
@pytest.mark.huge
def test_more_than_2_to_the_31_logits():
    width = 151936
    rows = 2**31 // width + 200
    leaf = torch.empty(rows, width, dtype=torch.bfloat16, device="cuda").normal_().requires_grad_()
    target = torch.randint(width, (rows,), device="cuda")
    with served_by("cuda", 2):
        result = ops.cross_entropy(leaf, target, reduction="none")
        result.sum().backward()
    for start in range(0, rows, 2048):
        part = leaf[start : start + 2048].detach().requires_grad_()
        expected = eager_cross_entropy(part, target[start : start + 2048], reduction="none")
        expected.sum().backward()
        assert_same((result[start : start + 2048], leaf.grad[start : start + 2048]), (expected, part.grad))


def test_many_rows_are_summed_in_stocks_order(device):
    logits, target = sample(5000, 16, torch.float32, device)
    target[::7] = -100
    check(ops.cross_entropy, eager_cross_entropy, logits, target, PIECES)


@pytest.mark.parametrize("autocast", [torch.bfloat16, torch.float16])
def test_autocast(autocast, dtype, device):
    logits, target = sample(dtype=dtype, device=device)
    with torch.autocast(device, autocast):
        check(unwidened, F.cross_entropy, logits, target, way(device), reduction="mean")
        check(ops.token_log_probs, eager_log_probs, logits, target, way(device))


def test_special_values(dtype, device):
    logits, target = sample(dtype=dtype, device=device)
    largest = torch.finfo(dtype).max
    for row, value in enumerate((torch.inf, -torch.inf, torch.nan, largest, -largest)):
        logits[row, 5] = logits[row + 5, target[row + 5]] = value
    logits[10], logits[11], logits[12], logits[13] = -torch.inf, 0.0, -0.0, logits[13] * 50
    logits[14] = -1000.0
    logits[14, target[14]] = -0.0
    check(ops.token_log_probs, eager_log_probs, logits, target, way(device))
    for labels in (target, torch.full_like(target, -100)):
        for reduction in ("mean", "sum", "none"):
            check(ops.cross_entropy, eager_cross_entropy, logits, labels, way(device), reduction=reduction)


@pytest.mark.parametrize("ignore_index", [0, 1, 5, -1, 7])
def test_another_ignore_index(ignore_index, device):
    logits, target = sample(40, 7, device=device)
    target[::3] = ignore_index
    check(ops.cross_entropy, eager_cross_entropy, logits, target, PIECES, ignore_index=ignore_index)


VIEWS = {
    "shifted": lambda each: each[:, :-1],
    "one sequence": lambda each: each[1, 1:],
    "every other row": lambda each: each[0, ::2],
    "batch second": lambda each: each.transpose(0, 1),
    "fewer classes": lambda each: each[..., :-8],
    "off by one": lambda each: each[..., 1:],
    "stepped": lambda each: each[..., ::2],
    "expanded": lambda each: each[:1].expand(3, -1, -1),
    "four dimensions": lambda each: each.unflatten(1, (2, 3))[:, :, 1:],
    "classes first": lambda each: each.transpose(0, 2).contiguous().transpose(0, 2),
}


@pytest.mark.parametrize("width", [WIDE, WIDE + 1])
@pytest.mark.parametrize("name", VIEWS)
def test_layouts(name, width, device):
    for dtype in (torch.bfloat16, torch.float32):
        logits, view = randn(3, 6, width, dtype=dtype, device=device), VIEWS[name]
        target = torch.randint(1000, (*view(logits).shape[:-1], 2), device=device)[..., 0]
        before = direct.calls.copy()
        actual = differentiated(ops.token_log_probs, logits, target, view)
        assert_same(actual, differentiated(eager_log_probs, logits, target, view))
        if device == "cpu" or (name == "shifted" and width == WIDE):
            assert direct.calls - before == {way(device): 1, f"{way(device)} backward": 1}


def outcome(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, target: (logits, target.fill_(-1)),
        lambda logits, target: (logits, target.fill_(7)),
        lambda logits, target: (logits, target.fill_(-100)),
        lambda logits, target: (logits, target[1:]),
        lambda logits, target: (logits, target[:, None]),
        lambda logits, target: (logits, target.int()),
        lambda logits, target: (logits, target.byte()),
        lambda logits, target: (logits, logits.float().softmax(1)),
        lambda logits, target: (logits.double(), target),
        lambda logits, target: (logits.long(), target),
        lambda logits, target: (logits[0], target[0]),
        lambda logits, target: (logits[:0], target[:0]),
        lambda logits, target: (logits[:, :1], target * 0),
        lambda logits, target: (logits[:, :0], target),
        lambda logits, target: (logits.expand(7, 7, 7), target.expand(7, 7)),
        lambda logits, target: (logits.to_sparse(), target),
    ],
)
def test_odd_arguments_give_what_stock_gives(change):
    arguments = change(*sample(7, 7))
    for ours, eager in ((ops.cross_entropy, eager_cross_entropy), (ops.token_log_probs, eager_log_probs)):
        actual, expected = outcome(ours, *arguments), outcome(eager, *arguments)
        if isinstance(expected, torch.Tensor):
            assert_same(actual, expected)
        else:
            assert actual == expected


def test_bad_options():
    logits, target = sample(7, 7)
    for options in ({"reduction": "median"}, {"ignore_index": 1.5}, {"ignore_index": None}):
        expected = outcome(eager_cross_entropy, logits, target, **options)
        assert outcome(ops.cross_entropy, logits, target, **options) == expected
    with pytest.raises(TypeError, match="target must be a tensor, not list"):
        ops.token_log_probs(logits, [0] * 7)


@pytest.mark.gpu
@pytest.mark.parametrize("function, label", [("cross_entropy", -1), ("cross_entropy", WIDE), ("token_log_probs", -100)])
def test_a_bad_label_on_a_gpu_trips_torchs_assertion(function, label):
    code = f"""
        import torch
        from hf_fastnorm import ops
        try:
            ops.{function}(torch.randn(3, {WIDE}).cuda(), torch.tensor([1, {label}, 2]).cuda()).tolist()
        except RuntimeError as error:
            print(error)
    """
    assert "device-side assert" in run_python(code)


def differentiate_after(keep, logits, target, **backward):
    """`keep` is given the logits between the two passes."""
    leaf = logits.clone().requires_grad_()
    made = leaf * 1
    result, kept = ops.cross_entropy(made, target), keep(made)
    del made
    result.backward(**backward)
    return leaf, result, kept


def test_the_gradient_overwrites_nothing_that_is_still_needed(device):
    logits, target = sample(device=device)
    reference = logits.clone().requires_grad_()
    eager_cross_entropy(reference, target).backward()

    keepers = [lambda x: x, lambda x: x.detach(), lambda x: x.data[3:], lambda x: x.detach()._lazy_clone()]
    for keep in keepers:
        leaf, _, kept = differentiate_after(keep, logits, target)
        assert_same((leaf.grad, kept), (reference.grad, logits[-len(kept) :]))

    leaf, result, _ = differentiate_after(lambda x: None, logits, target, retain_graph=True)
    result.backward()
    assert_same(leaf.grad, reference.grad * 2)
    with pytest.raises(RuntimeError, match="second time"):
        result.backward()


EDITS = [
    lambda x: x.div_(3),
    lambda x: x.data.zero_(),
    lambda x: x.detach()[:, 3].fill_(9),
    lambda x: x.untyped_storage().resize_(0),
    lambda x: (x.untyped_storage().resize_(2 * x.nbytes), x.detach().add_(1)),
]


@pytest.mark.parametrize(
    "device, on_side_stream",
    [("cpu", False), *(pytest.param("cuda", each, marks=pytest.mark.gpu) for each in (False, True))],
)
@pytest.mark.parametrize("edit", EDITS)
def test_logits_may_be_edited_before_the_backward_pass(edit, on_side_stream, device):
    logits, target = sample(device=device)
    with torch.cuda.stream(torch.cuda.Stream()) if on_side_stream else contextlib.nullcontext():
        if on_side_stream:
            torch.cuda.synchronize()
        leaf, _, _ = differentiate_after(edit, logits, target)
        logits.requires_grad_()
        eager_cross_entropy(logits, target).backward()
        assert_same(leaf.grad, logits.grad)


def test_memory_whose_address_is_known_stays_where_it_is():
    logits, target = sample(dtype=torch.float32)
    leaf = logits.requires_grad_()
    made = leaf * 1
    for tensor, address, array in ((leaf, leaf.data_ptr(), None), (made, made.data_ptr(), made.detach().numpy())):
        result = ops.cross_entropy(tensor, target)
        tensor.detach().zero_()
        assert tensor.data_ptr() == address and result.grad_fn and (array is None or not array.any())


def test_two_losses_share_the_logits(device):
    logits, target = sample(device=device)

    def both(cross_entropy, log_probs):
        def function(made, labels):
            address = log_softmax.address_of(made)
            result = cross_entropy(made, labels) + log_probs(made, labels.flip(0)) + made.float().square().mean()
            assert log_softmax.address_of(made) == address
            return result

        return differentiated(function, logits, target)

    assert_same(both(ops.cross_entropy, ops.token_log_probs), both(eager_cross_entropy, eager_log_probs))


def test_saved_tensors_may_be_offloaded(device):
    logits, target = sample(device=device)
    with torch.autograd.graph.save_on_cpu():
        check(ops.cross_entropy, eager_cross_entropy, logits, target, way(device))


@pytest.mark.parametrize("counts", ["nothing", "forward", "backward"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant, counts, device):
    logits, target = sample(device=device)
    grads = []
    for function in (ops.cross_entropy, eager_cross_entropy):
        leaf = logits.clone().requires_grad_()
        with FlopCounterMode(display=False) if counts == "forward" else contextlib.nullcontext():
            result = checkpoint(lambda x, f=function: f(x * 2, target).exp(), leaf, use_reentrant=reentrant)
        with FlopCounterMode(display=False) if counts == "backward" else contextlib.nullcontext():
            result.backward()
        grads.append(leaf.grad)
    assert_same(*grads)


def test_second_derivatives(device):
    logits, target = sample(9, dtype=torch.float32, device=device)
    found = []
    for function in (ops.cross_entropy, eager_cross_entropy):
        leaf = logits.clone().requires_grad_()
        result = function(leaf * 2, target)
        (first,) = torch.autograd.grad(result.square(), leaf, create_graph=True)
        (first.square().sum() + result).backward()
        found.append((first.detach(), leaf.grad))
    assert_same(found[0][0], found[1][0])
    torch.testing.assert_close(found[0][1], found[1][1])
    assert direct.calls["plain PyTorch backward: a second derivative may be taken"]


def test_transforms_and_batched_gradients():
    logits, target = sample(3, 5, torch.float32)
    for transform in (
        lambda f: torch.func.jacrev(f)(logits),
        lambda f: torch.func.jvp(f, (logits,), (logits,))[1],
        lambda f: torch.autograd.functional.jacobian(f, logits, vectorize=True),
    ):
        assert_same(*(transform(lambda x, f=f: f(x, target)) for f in (ops.token_log_probs, eager_log_probs)))


def test_compiled_code_holds_the_original():
    logits, target = sample(3, 5)
    for ours, eager in ((ops.cross_entropy, eager_cross_entropy), (ops.token_log_probs, eager_log_probs)):
        with served_by("", 0):
            actual = differentiated(torch.compile(ours, fullgraph=True, backend="eager"), logits, target)
        assert_same(actual, differentiated(eager, logits, target))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    with mode(), served_by(way(device)):
        logits, target = sample(device=device)
        assert_same(ops.cross_entropy(logits, target), eager_cross_entropy(logits, target))


def test_shared_logits_can_be_copied_and_saved(tmp_path, device):
    logits, target = sample(device=device)
    made = logits.requires_grad_() * 1
    result = ops.cross_entropy(made, target)
    torch.save(made.detach(), tmp_path / "logits")
    assert_same((torch.load(tmp_path / "logits"), copy.deepcopy(made.detach())), (logits, logits))
    result.backward()


@pytest.mark.gpu
def test_a_cuda_graph_of_both_passes():
    logits, target = sample(device="cuda")
    leaf, graph = logits.clone().requires_grad_(), torch.cuda.CUDAGraph()
    ops.cross_entropy(logits, target)
    with served_by("cuda", 2), torch.cuda.graph(graph):
        result = ops.cross_entropy(leaf * 1, target)
        (grad,) = torch.autograd.grad(result, leaf)
    logits = logits.flip(0).requires_grad_()
    leaf.detach().copy_(logits.detach())
    graph.replay()
    expected = eager_cross_entropy(logits, target)
    assert_same((result, grad), (expected, *torch.autograd.grad(expected, logits)))


@pytest.mark.parametrize("architecture, formats", [*zip(ARCHITECTURES, FORMATS, strict=True)])
def test_the_kernel_compiles(architecture, formats):
    pytest.importorskip("cuda.bindings")
    assert nvrtc.compile_source(log_softmax.source(*formats), architecture).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("formats", FORMATS)
@pytest.mark.parametrize(
    "fault",
    [
        ("16 / Softmax::kBytes", "8 / Softmax::kBytes"),
        ("__fadd_rn(at_target, 0.f)", "at_target"),
        ("words[2], words[3]", "words[3], words[2]"),
    ],
)
def test_the_self_check_notices_a_fault(fault, formats):
    kernel = nvrtc.headers()["log_softmax.cu"]
    assert fault[0] in kernel
    faulty = log_softmax.source(*formats).replace('#include "log_softmax.cu"', kernel.replace(*fault))
    assert not log_softmax.agrees(log_softmax.Kernels(faulty, cuda := torch.device("cuda", 0)), *formats, 151936, cuda)


@pytest.mark.gpu
def test_after_a_failed_self_check_the_pieces_run(monkeypatch):
    monkeypatch.setattr(log_softmax, "agrees", lambda *arguments: False)
    monkeypatch.setattr("hf_fastnorm.errors._warned", {})
    with pytest.warns(RuntimeWarning, match="failed the self-check"):
        check(ops.cross_entropy, eager_cross_entropy, *sample(width=WIDE + 40, device="cuda"), PIECES)
