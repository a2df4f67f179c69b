"""The `hf-fastnorm` command. Speeds are printed, never asserted."""

import json
import re
from pathlib import Path

import pytest
import torch
from support import ROOT, small_model
from transformers import AutoModel, ViTConfig

from hf_fastnorm.bench import results, timing
from hf_fastnorm.bench.architectures import random_model
from hf_fastnorm.cli import demo, main

STORED = Path(__file__).parent / "stored" / "benchmark_format_1.json"


@pytest.mark.parametrize(("model_type", "what"), [("llama", "tokens and logits of 3 steps"), ("bert", "hidden states")])
def test_a_folder(model_type, what, device, tmp_path, capsys):
    small_model(model_type).save_pretrained(tmp_path)
    assert main([str(tmp_path), "--tokens", "3", "--device", device, "--dtype", "bfloat16"]) == 0
    printed = capsys.readouterr().out
    assert "5 norms patched" in printed and f"{device} with add" in printed
    assert f"Outputs: identical ({what}, bfloat16 on {device}" in printed and re.search(
        r"Speed: \d+\.\d\dx stock", printed
    )


@pytest.mark.hub
def test_the_default_model(capsys):
    assert main(["--tokens", "4", "--device", "cpu"]) == 0
    assert "> The sky" in capsys.readouterr().out


def test_different_outputs_fail(tmp_path, monkeypatch, capsys):
    def spoil(model):
        model.model.norm.variance_epsilon = 1.0
        return model

    small_model("llama").save_pretrained(tmp_path)
    monkeypatch.setattr(demo, "patch_model", spoil)
    assert main([str(tmp_path), "--tokens", "2"]) == 1
    assert "Outputs: DIFFERENT" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["no such folder", "empty", "broken weights", "takes images"])
def test_a_model_that_cannot_be_loaded_gets_one_line(fault, tmp_path, capsys):
    if fault == "broken weights":
        small_model("llama").save_pretrained(tmp_path)
        (tmp_path / "model.safetensors").write_bytes(b"not weights")
    elif fault == "takes images":
        AutoModel.from_config(ViTConfig(hidden_size=24, num_hidden_layers=1)).save_pretrained(tmp_path)
    capsys.readouterr()
    assert main([str(tmp_path / "missing" if fault == "no such folder" else tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"hf-fastnorm: cannot load {tmp_path}")


@pytest.mark.parametrize(
    ("name", "millions"),
    [("llama-3.1-8b", 8030), ("qwen3-0.6b", 596), ("gemma-3-1b", 1000), ("bert-base", 109), ("smollm2-135m", 135)],
)
def test_random_architectures_have_their_published_size(name, millions):
    assert round(random_model(name, torch.device("meta"), torch.bfloat16).num_parameters() / 1e6) == millions


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--random", "gpt-9"], "invalid choice"),
        (["--tokens", "0"], "positive integer"),
        (["--device", "abacus"], "cannot use abacus"),
        (["bench", "everything"], "no part is called"),
        (["bench", "--json", "no/such/folder.json"], "folder that exists"),
        (["bench", "--plot", "chart.txt"], "--plot takes"),
    ],
)
def test_bad_arguments(arguments, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert words in capsys.readouterr().err


def test_the_benchmark_writes_what_it_prints(tmp_path, capsys):
    path = tmp_path / "results.json"
    assert main(["bench", "serving", "--only", "RMSNormQuant*", "--device", "cpu", "--json", str(path)]) == 0
    printed, written = capsys.readouterr().out, json.loads(path.read_text())
    assert written["versions"]["torch"] == torch.__version__ and written["hardware"]["cpu"]
    assert {name: entry["identical"] for name, entry in written["cases"][0]["contenders"].items()} == {
        "stock": True,
        "ours": True,
        "copy": None,
    }
    assert main(["bench", "--load", str(path), "--plot", str(tmp_path / "chart.png")]) == 0
    assert capsys.readouterr().out == printed
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_checks_outputs_and_takes_turns():
    order = []

    def contender(name, value):
        return lambda call: order.append(name) or torch.tensor(value)

    contenders = {"stock": contender("s", 1.0), "ours": contender("o", 1.0), "peer": contender("p", 1.5)}
    measured = timing.measure(timing.Case(contenders, timing.wall_clock(warm_ups=0), rounds=12))
    assert [entry["identical"] for entry in measured.values()] == [True, True, False]
    checks, *rounds = ("".join(order[first : first + 3]) for first in range(0, len(order), 3))
    assert checks == "sop" and [sorted(each) for each in rounds] == [sorted("sop")] * 12
    assert rounds[1::2] == [each[::-1] for each in rounds[::2]]
    assert {each[1] for each in rounds} == set("sop")


def test_stored_results_of_format_1_open():
    """Never write this file again: it stands for what users have stored. Its numbers are made up."""
    assert (
        "| a case | 2 µs ±25% | 6 µs ±17%, **4.00x** | 4 µs ±0%, **2.00x** ≠ | 1 µs ±0%, **50.0%** |"
        in results.markdown(results.load(STORED))
    )


@pytest.mark.parametrize(
    ("content", "words"), [("", "not a results file"), ("[1]", "not a results file"), ('{"format": 2}', "newer")]
)
def test_other_files_are_refused(content, words, tmp_path, capsys):
    (tmp_path / "file.json").write_text(content)
    assert main(["bench", "--load", str(tmp_path / "file.json")]) == 2
    assert words in capsys.readouterr().err


def test_the_documented_figures_are_those_of_the_committed_results():
    expected = [results.markdown(results.load(path)) for path in sorted((ROOT / "docs" / "benchmarks").glob("*.json"))]
    assert expected and all(text in (ROOT / "docs" / "figures.md").read_text(encoding="utf-8") for text in expected)
