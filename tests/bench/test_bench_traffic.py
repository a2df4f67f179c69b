"""`hf-fastnorm bench traffic`. Speeds are never asserted."""

import json
import pkgutil
import random
from unittest import mock

import pytest
import torch
from support import small_model

from hf_fastnorm import report
from hf_fastnorm.bench import decoding, results, traffic
from hf_fastnorm.bench.architectures import ARCHITECTURES, random_model
from hf_fastnorm.bench.jobs import JOBS, Batch
from hf_fastnorm.cli import main


def tiny(job, device):
    torch.manual_seed(0)
    if name := JOBS[job].model:
        model_type, sizes = ARCHITECTURES[name]
        sizes = {key: 1 if "layers" in key else 24 if size == 768 else size for key, size in sizes.items()}
        with mock.patch.dict(ARCHITECTURES, {name: (model_type, sizes)}):
            return random_model(name, torch.device(device), torch.float32)
    model_type = "bert" if JOBS[job].kind == "encoding" else "qwen3"
    return small_model(model_type, device=device, vocab_size=20000, hidden_size=32)


@pytest.mark.parametrize("job", JOBS)
def test_a_job_notices_other_bits_and_ours_has_stocks(job, device):
    if job == "lora":
        pytest.importorskip("peft")
    requests = [Batch([min(each, 20) for each in lengths], 3) for lengths, _ in JOBS[job].draw(random.Random(0), 2)]
    models = {name: tiny(job, device) for name in ("stock", "ours", "other")}
    with torch.no_grad():
        models["other"].get_input_embeddings().weight.mul_(1.01)
    digests = {}
    for name, model in models.items():
        torch.manual_seed(0)
        digests[name] = traffic.Contender(name, job, model).take_turn(requests)[1]
    assert digests["stock"] == digests["ours"] != digests["other"]
    assert report(models["ours"]).to_dict()["kernel_calls"]


@pytest.mark.parametrize("job", ["batch", "speech", "queries", "lora"])
def test_the_compiled_peer_runs_compiled_code(job, monkeypatch):
    if job == "lora":
        pytest.importorskip("peft")
    graphs, compile_with = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_with(function, backend=backend))
    digests = traffic.Contender("torch.compile", job, tiny(job, "cpu")).take_turn([Batch([5, 7], 3)] * 2)[1]
    assert graphs and digests[0] == digests[1]


@pytest.mark.parametrize("job", JOBS)
def test_only_the_last_pass_repeats_lengths(job):
    first, second, third = (JOBS[job].draw(random.Random(seed), 4) for seed in traffic.PASSES.values())
    assert first != second == third and len({max(each.lengths) for each in first + second}) > 3


@pytest.mark.parametrize(("stocks_last", "verdict"), [("b", False), ("c", None)])
def test_other_bits_count_only_if_stock_repeats_itself(stocks_last, verdict):
    digests = zip(("a", "b", stocks_last), ("x", "b", stocks_last), strict=True)
    passes = traffic.judged([{"stock": {"identical": stock}, "ours": {"identical": ours}} for stock, ours in digests])
    assert [each["ours"]["identical"] for each in passes] == [verdict, True, True]


def test_what_is_timed_as_start_up_exists():
    assert all(callable(pkgutil.resolve_name(each)) for each in traffic.START_UP)


def test_the_command_writes_three_passes(tmp_path, capsys, device):
    path, choice = tmp_path / "traffic.json", "--jobs queries chat --models minilm-l6 --scale 0.01 --peers"
    assert main(["bench", "traffic", "--device", device, "--json", str(path), *choice.split()]) == 0
    cases = json.loads(path.read_text())["cases"]
    assert [case["name"] for case in cases] == [f"queries x 3, minilm-l6 in float32: {each}" for each in traffic.PASSES]
    assert all([*case["contenders"]] == ["stock", "ours"] and case["contenders"]["ours"]["identical"] for case in cases)
    first = cases[0]["contenders"]["ours"]
    assert 0 < first["start_up_microseconds"] < 3 * first["microseconds"][0]  # it is a part of that pass
    assert capsys.readouterr().out == results.markdown(results.load(path))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("traffic --scale 0", "above 0"), ("traffic --scale nan", "above 0"), ("host --peers", "for the part traffic")],
)
def test_bad_options(arguments, words, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments.split()])
    assert words in capsys.readouterr().err


def test_the_hooked_decoding_case_has_stocks_bits(monkeypatch, no_grad):
    monkeypatch.setattr(decoding, "new_model", lambda *_: tiny("chat", "cpu"))
    monkeypatch.setattr(decoding, "NEW_TOKENS", 3)
    (build,) = (build for name, build in decoding.decoding_cases(torch.device("cpu")) if "hook" in name)
    assert [entry["identical"] for entry in build().values()] == [True, True, True, None]  # the last is the limit
