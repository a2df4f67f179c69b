"""`hf-fastnorm bench`, and its results files."""

import io
import json
import re
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT

from hf_fastnorm.bench import results, timing
from hf_fastnorm.cli import main

STORED = Path(__file__).parents[1] / "stored" / "benchmark_format_1.json"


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


def chart_texts(folder, *cases):
    """Each case is a part, a name and any further contenders."""
    import matplotlib

    stock, found = {"identical": True, "microseconds": [6e6]}, results.load(STORED)
    for part, name, others in cases:
        contenders = {"stock": stock, "ours": {**stock, "microseconds": [4e6]}, **others}
        found["cases"].append({"part": part, "name": name, "contenders": contenders})
    results.save(found, folder / "file.json")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert main(["bench", "--load", str(folder / "file.json"), "--plot", str(folder / "chart.svg")]) == 0
    return set(re.findall(r">([^<]+)</text>", (folder / "chart.svg").read_text(encoding="utf-8")))


PEER = {"peer": {"identical": False, "microseconds": [2e6], "first_call_microseconds": 39e6}}


def test_the_chart_shows_speed_bits_and_the_first_call(tmp_path):
    texts = chart_texts(tmp_path, ("models", "tiny, decode 16 tokens", {}), ("training", "tiny, AdamW step", PEER))
    assert {"Decoding", "Training", "1.50x hf_fastnorm", "3.00x peer", "yes", "no", "39.0 s"} <= texts
    assert not {"Prefill", "a case"} & texts


def test_the_chart_of_traffic_shows_each_pass(tmp_path):
    texts = chart_texts(tmp_path, ("traffic", "chat: first pass", PEER), ("traffic", "chat: new lengths", {}))
    assert {"chat", "first pass", "new lengths", "1.50", "3.00", "hf_fastnorm", "peer"} <= texts


@pytest.mark.parametrize("identical", [True, False, None])
def test_the_chart_of_traffic_marks_other_bits_and_unknown_ones(identical, tmp_path):
    texts = chart_texts(tmp_path, ("traffic", "chat: first pass", {"peer": {**PEER["peer"], "identical": identical}}))
    assert ("<pattern" in (tmp_path / "chart.svg").read_text(encoding="utf-8")) == (identical is not True)
    assert any("Dotted: unknown" in text for text in texts) == (identical is None)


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


def damaged(change):
    found = json.loads(STORED.read_text())
    change(found, found["cases"][0]["contenders"])
    return json.dumps(found)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "line 1 column 1"),
        (STORED.read_text()[:-9], "column"),
        ("[" * 100_000, "not a results file"),
        ("[1]", 'the file has no "format"'),
        ('{"format": 2}', "newer"),
        ('{"format": "1"}', '"format" of the file is "1", not a whole number'),
        (damaged(lambda file, case: file.update(cases=[])), "it has no cases"),
        (damaged(lambda file, case: file["hardware"].clear()), '"hardware" has no "gpu"'),
        (damaged(lambda file, case: case.pop("stock")), "the case 'a case' has no \"stock\""),
        (damaged(lambda file, case: case["ours"].update(identical="false")), 'is "false", not true, false or null'),
        (damaged(lambda file, case: case["ours"]["microseconds"].clear()), "'ours' in the case 'a case' has no times"),
        (damaged(lambda file, case: case["ours"]["microseconds"].pop()), "different numbers of times"),
        (damaged(lambda file, case: case["ours"].update(peak_bytes="1 GB")), 'is "1 GB", not a number'),
        *(
            (damaged(lambda file, case, time=time: case["ours"].update(microseconds=[time] * 3)), "a positive number")
            for time in (0, -1, float("nan"), float("inf"), "1,5", None, True)
        ),
    ],
    ids=lambda value: value[-20:],
)
def test_a_damaged_file_gets_one_line_with_the_cause(content, words, tmp_path, capsys):
    (tmp_path / "file.json").write_text(content)
    assert main(["bench", "--load", str(tmp_path / "file.json")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line and "file.json" in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_has_saved_opens(encoding, tmp_path):
    (tmp_path / "file.json").write_text(STORED.read_text(), encoding=encoding, newline="\r\n")
    assert results.load(tmp_path / "file.json") == results.load(STORED)


@pytest.mark.parametrize(
    ("encoding", "cell"), [("ascii", "4 ?s ?0%, **2.00x** ?"), ("cp1252", "4 µs ±0%, **2.00x** ?")]
)
def test_a_console_that_is_not_utf_8(encoding, cell, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding, write_through=True))
    assert main(["bench", "--load", str(STORED)]) == 0
    assert cell in sys.stdout.buffer.getvalue().decode(encoding)


def test_the_documented_figures_are_those_of_the_committed_results():
    expected = [results.markdown(results.load(path)) for path in sorted((ROOT / "docs" / "benchmarks").glob("*.json"))]
    assert expected and all(text in (ROOT / "docs" / "figures.md").read_text(encoding="utf-8") for text in expected)
