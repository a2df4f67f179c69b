"""`hf-fastnorm run`. Each start imports torch twice, so the programs here check much at once."""

import json
import os
import signal
import subprocess
import sys

import pytest
import torch
from support import small_model

from hf_fastnorm.cli import main

RUN = ["-m", "hf_fastnorm", "run"]


def python(*arguments, folder, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)


LOOKS_AROUND = """
import json, os, signal, sys
import sitecustomize
cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None
found = sys.orig_argv, sys.argv, sys.path, __name__, __file__, dict(os.environ), cores, sitecustomize.MARK
print(json.dumps([*found, "torch" in sys.modules, [str(signal.getsignal(each)) for each in (2, 15)]]), flush=True)
if "--die" in sys.argv:
    signal.raise_signal(signal.SIGTERM)
sys.exit(7)
"""


@pytest.mark.parametrize(
    ("program", "status"),
    [(["program.py", "--json", "--", "-m", ""], 7), (["-m", "program", "--die"], -signal.SIGTERM)],
)
def test_the_program_runs_as_it_would_by_hand(program, status, tmp_path):
    (tmp_path / "program.py").write_text(LOOKS_AROUND)
    (tmp_path / "sitecustomize.py").write_text("MARK = 'the user\\'s own'")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    by_hand, ours = (
        python("-u", "-W", "ignore", *before, *program, folder=tmp_path, PYTHONPATH=path, OMP_PROC_BIND="true")
        for before in ([], RUN)
    )
    assert json.loads(ours.stdout) == json.loads(by_hand.stdout) and ours.returncode == by_hand.returncode == status
    assert ("nothing was patched" in ours.stderr) == (status == 7)


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "lm_eval"], "run -m MODULE"),
        (["run", "python3", __file__], "Leave `python3` out"),
        (["run", "accelerate", "launch", __file__], "accelerate launch -m hf_fastnorm run SCRIPT"),
        ([__file__, "--epochs", "3"], f"hf-fastnorm run {__file__} --epochs 3"),
    ],
)
def test_a_wrong_way_to_start_a_script_is_told_the_right_one(arguments, advice, capsys):
    assert main(arguments) == 2 and advice in capsys.readouterr().err


EMBEDS = """
import sys, numpy
from sentence_transformers import SentenceTransformer
numpy.save(sys.argv[1], SentenceTransformer(sys.argv[2], device="cpu").encode(sys.argv[3:]))
"""


@pytest.mark.hub
def test_a_sentence_transformers_script_gives_the_same_numbers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import numpy

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["The sky is blue.", "Why?"]
    (tmp_path / "embed.py").write_text(EMBEDS)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(torch.get_num_threads()))  # bits go by it
    done = python(*RUN, "embed.py", "out.npy", name, *texts, folder=tmp_path, **threads)
    assert done.returncode == 0, done.stderr
    expected = library.SentenceTransformer(name, device="cpu").encode(texts)
    assert numpy.load(tmp_path / "out.npy").tobytes() == expected.tobytes()
    assert f"BertModel from {name}" in done.stderr and "Calls: 13 on kernels, 0 on the original code" in done.stderr


FREES_ITS_MODEL = """
import gc, os, weakref, torch
from transformers import AutoModelForCausalLM
os.chdir("model")
model, info = AutoModelForCausalLM.from_pretrained(".", output_loading_info=True)
with torch.no_grad():
    model(torch.ones(1, 3, dtype=torch.long))
weight = weakref.ref(model.model.layers[0].mlp.up_proj.weight)
del model
gc.collect()
assert weight() is None
raise KeyError("the program's own")
"""


def test_the_report_covers_a_model_that_was_freed_before_an_error(tmp_path):
    small_model("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "program.py").write_text(FREES_ITS_MODEL)
    options = ["--json", "report.json", "--strict", "--no-replay", "--fuse", "norm", "--exclude", "model.norm"]
    done = python(*RUN, *options, "program.py", folder=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith('KeyError: "the program\'s own"\n'), done.stderr
    (model,) = json.loads((tmp_path / "report.json").read_text())["models"]
    assert not model["replay"]["layers"]
    assert (model["name"], model["backends"], list(model["skipped"])) == (
        "LlamaForCausalLM from .",
        {"cpu": 4},
        ["model.norm"],
    )


def test_only_the_first_rank_reports(tmp_path):
    (tmp_path / "program.py").write_text("print('done')")
    done = python(*RUN, "--json", "report.json", "program.py", folder=tmp_path, RANK="1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "") and not (tmp_path / "report.json").exists()
