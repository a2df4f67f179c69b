"""`compare(..., timed=True)`, on a clock that only the work moves."""

import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from replaying import layer_calls, replaying, units, without_python
from support import assert_same, randn, small_model, tokens
from torch import nn

from hf_fastnorm import compare, patch_model, report
from hf_fastnorm.patching.patch import patch_of
from hf_fastnorm.patching.timing import Timing, time_in_pairs


def is_patched_turn(model):
    return any(patch.active for module in model.modules() if (patch := patch_of(module)))


@pytest.fixture
def taking(monkeypatch):
    """Makes work that takes the given seconds on each side, one number for each run. The last repeats."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("hf_fastnorm.patching.timing.perf_counter", lambda: clock.now)

    def taking(stock, patched, work=lambda norm: norm(torch.ones(2, 8))):
        sides = [itertools.chain(each, itertools.repeat(each[-1])) for each in (stock, patched)]

        def timed_work(model):
            clock.now += next(sides[is_patched_turn(model)])
            return work(model)

        return timed_work

    return taking


def test_the_gain_is_that_of_warm_runs_and_the_first_run_is_told_apart(taking):
    model = nn.LayerNorm(8)
    verdict = compare(model, taking([9, 3], [5, 1, 4, 1]), timed=True)
    assert verdict.identical and (verdict.speedup, verdict.spread) == (3, (3, 3)) and not report(model).patched
    assert repr(verdict).splitlines() == [
        "Outputs: identical (kernel calls in a run: 1)",
        "Speed: 3.00x stock (spread 3.00x to 3.00x, from 6 interleaved pairs). A run takes 1.00 s, and stock's 3.00 s.",
        "First run: 5.00 s. Warming up cost 7.00 s in all, over the first 3 runs.",
    ]


def test_a_loss_is_called_one(taking):
    verdict = compare(nn.LayerNorm(8), taking([1], [2]), timed=True)
    assert verdict.speedup == 0.5 and "0.50x stock, which is slower" in str(verdict)


@pytest.mark.parametrize("stock", [[1.01], [1.5, 1.5, 0.9] * 5], ids=["too small", "too uneven"])
def test_noise_is_no_gain(stock, taking):
    verdict = compare(nn.LayerNorm(8), taking(stock, [1]), timed=True)
    assert verdict.speedup == 1 and "no gain or loss beyond the noise" in str(verdict)


def test_one_disturbed_run_does_not_hide_a_gain(taking):
    verdict = compare(nn.LayerNorm(8), taking([2], [1, 1, 1, 1, 9, 1]), timed=True)
    assert (verdict.speedup, verdict.spread) == (2, (2, 2)) and "12 interleaved pairs" in str(verdict)


def test_with_the_patch_disabled_no_luck_makes_a_gain(taking, monkeypatch):
    monkeypatch.setenv("HF_FASTNORM_DISABLE", "1")
    verdict = compare(nn.LayerNorm(8), taking([2, 2, 1, 1, 1, *[2, 1, 1, 2] * 3], [1]), timed=True)
    assert (verdict.speedup, verdict.spread) == (1, (2, 2)) and "HF_FASTNORM_DISABLE is set" in str(verdict)


@pytest.mark.parametrize("drift", [1, 1.05, 0.95])
def test_equal_sides_on_a_noisy_machine_seldom_show_a_gain(drift):
    noise = random.Random(0)

    def speedup():
        slowness = (drift**run for run in itertools.count())
        stock, patched = (lambda: next(slowness) * noise.lognormvariate(0, 0.2) for _ in range(2))
        return time_in_pairs(stock, patched, 1, 1, True).speedup

    assert sum(speedup() > 1 for _ in range(1000)) < 30


@pytest.mark.parametrize(("count", "spread"), [(6, (1, 6)), (9, (2, 8)), (12, (3, 10)), (50, (18, 33))])
def test_the_spread_is_the_sign_tests_interval(count, spread):
    assert Timing([1], [(ratio, 1) for ratio in range(count, 0, -1)]).spread == spread


def test_ranks_run_equally_often_whatever_their_clocks_say():
    def runs(stock, patched):
        log = []
        time_in_pairs(lambda: log.append("stock") or stock, lambda: log.append("ours") or patched, stock, patched, True)
        return log

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert runs(0.001, 0.001) == runs(2, 1)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("options", [{}, {"output_hidden_states": True}])
def test_every_timed_run_is_a_replay_of_the_whole_model(options, device, taking, no_grad):
    """For hidden states, Transformers installs hooks at the first call."""
    model, played = patch_model(small_model("llama", device=device)), []

    def work(model):
        before = layer_calls(model)["replayed"]
        logits = model(tokens(device), **options).logits
        if is_patched_turn(model):
            played.append(layer_calls(model)["replayed"] > before and units(model) == {""})
        return logits

    with replaying(model):
        assert compare(model, taking([0.25], [0.125], work), timed=True).speedup == 2
    assert played[9:-1] == [True] * 12


def test_the_model_stays_warm(device, taking, no_grad):
    model = patch_model(small_model("llama", device=device))
    assert compare(model, taking([2], [1], lambda model: model(tokens(device)).logits), timed=True)
    with without_python():
        model(tokens(device))


def test_stocks_timed_runs_pass_through_nothing_of_ours(taking):
    def work(norm):
        turns.append((is_patched_turn(norm), "_call_impl" in vars(norm)))
        return norm(torch.ones(2, 8))

    turns = []
    assert compare(nn.LayerNorm(8), taking([2], [1], work), timed=True).kernel_calls
    assert {*turns[2:]} == {(False, False), (True, True)}


def test_a_difference_that_comes_only_when_warm_is_found(taking):
    runs = itertools.count()

    def work(norm):
        return norm(torch.ones(2, 8)) + (is_patched_turn(norm) and next(runs) > 2)

    verdict = compare(nn.LayerNorm(8), taking([2], [1], work), timed=True)
    assert not verdict.identical and verdict.stock_repeats


@pytest.mark.parametrize("fails", [False, True])
def test_each_training_step_starts_from_the_same_state(fails, taking):
    def step(model):
        losses.append(loss := model(x).square().sum())
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        if fails and len(losses) == 8:
            raise KeyError

    x, losses, model = randn(4, 8), [], patch_model(nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8)))
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if fails:
        with pytest.raises(KeyError):
            compare(model, taking([2], [1], step), timed=True)
    else:
        assert compare(model, taking([2], [1], step), timed=True).speedup == 2
    assert_same(losses, losses[:1] * len(losses))
    assert_same(list(model.state_dict().values()), list(before.values()))
    assert model[0].weight.grad is None and torch.equal(torch.get_rng_state(), state) and is_patched_turn(model)


@pytest.mark.gpu
def test_the_clock_is_read_only_when_the_gpu_has_finished(monkeypatch):
    def clock():
        idle.append(torch.cuda.current_stream().query())
        return len(idle)

    def work(norm):
        torch.cuda._sleep(20_000_000)
        return norm(x)

    x, idle = randn(2, 8, device="cuda"), []
    monkeypatch.setattr("hf_fastnorm.patching.timing.perf_counter", clock)
    assert compare(nn.LayerNorm(8).cuda(), work, timed=True) and idle and all(idle)
