"""`hf-fastnorm run`. Each start imports torch twice, so the programs here check much at once."""

import json
import os
import re
import signal
import subprocess
import sys
import venv

import pytest
import torch
from support import ROOT, small_model

from hf_fastnorm.cli import loaded, main

RUN = ["-m", "hf_fastnorm", "run"]


def python(*arguments, folder, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env={**os.environ, **environment}, capture_output=True, text=True)


LOOKS_AROUND = """
import json, os, signal, sys
import sitecustomize
cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None
environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_FASTNORM_")}
environment["PYTHONPATH"] = [each for each in environment["PYTHONPATH"].split(os.pathsep) if not each.endswith("boot")]
found = sys.orig_argv, sys.argv, sys.path, __name__, __file__, environment, cores, sitecustomize.MARK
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
    assert "nothing was patched" in ours.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["run", "no_such_command"], "run -m MODULE"),
        (["run", "python3", __file__], "Leave `python3` out"),
        (["run", "sh", "job.sh"], "In a shell script, put `hf-fastnorm run`"),
        ([__file__, "--epochs", "3"], f"hf-fastnorm run {__file__} --epochs 3"),
    ],
)
def test_a_wrong_way_to_start_a_script_is_told_the_right_one(arguments, advice, capsys):
    assert main(arguments) == 2 and advice in capsys.readouterr().err


EMBEDS = """
import sys, numpy
from sentence_transformers import SentenceTransformer
numpy.save(sys.argv[1], SentenceTransformer(sys.argv[2], device="cpu").encode(sys.argv[3:], batch_size=1))
"""


@pytest.mark.hub
def test_a_sentence_transformers_script_gives_the_same_numbers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    import numpy

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [f"Why is the sky {'so ' * n}blue?" for n in range(8)]
    (tmp_path / "embed.py").write_text(EMBEDS)
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(torch.get_num_threads()))  # bits go by it
    done = python(*RUN, "--json", "report.json", "embed.py", "out.npy", name, *texts, folder=tmp_path, **threads)
    assert done.returncode == 0, done.stderr
    expected = library.SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    assert numpy.load(tmp_path / "out.npy").tobytes() == expected.tobytes()
    (model,) = json.loads((tmp_path / "report.json").read_text())["models"]
    assert model["name"] == f"BertModel from {name}" and model["kernel_calls"] and model["replay"]["replayed_calls"]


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
    (stored,) = json.loads((ROOT / "tests/stored/run_format_1.json").read_text())["models"]
    assert all(type(model[key]) is type(value) for key, value in stored.items())
    assert (model["name"], model["backends"], list(model["skipped"])) == (
        "LlamaForCausalLM from .",
        {"cpu": 4},
        ["model.norm"],
    )


def test_after_a_launcher_only_the_first_rank_reports(tmp_path):
    (tmp_path / "program.py").write_text("print('done')")
    done = python(*RUN, "--json", "report.json", "program.py", folder=tmp_path, RANK="1")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "") and not (tmp_path / "report.json").exists()


LOOKS_FOR_RUN = """
import sys, sitecustomize
caught = next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
print(sys.path, "other" in sys.prefix and sorted(sys.modules), int(caught.split()[1], 16) >> 14 & 1, sitecustomize.MARK)
"""
STARTS_OTHERS = """
import multiprocessing, os, signal, subprocess, sys
for python in sys.argv[1:]:
    subprocess.run([python, "look.py"], check=True)
fork = multiprocessing.get_context("fork")
(child := fork.Process(target=__import__, args=["look"])).start()
child.join()

import torch
from transformers import AutoConfig, AutoModelForCausalLM
config = AutoConfig.from_pretrained("model")
with torch.device("meta"):
    AutoModelForCausalLM.from_config(config)
model = AutoModelForCausalLM.from_config(config)

@torch.no_grad()
def call(times):
    for _ in range(times):
        model(torch.ones(1, 3, dtype=torch.long))

for times in (0, 1, 1):
    (child := fork.Process(target=call, args=[times])).start()
    child.join()
with fork.Pool(1, signal.signal, [signal.SIGINT, signal.SIG_IGN]) as pool:
    pool.apply(call, [2])

# As Lightning does. It would call any handler that it found.
earlier = signal.signal(signal.SIGTERM, lambda *_: print("stopping", flush=True))
signal.raise_signal(signal.SIGTERM)
assert earlier is signal.SIG_DFL
signal.signal(signal.SIGTERM, earlier)
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_a_program_that_builds_its_model_and_starts_other_processes(tmp_path):
    small_model("llama").config.save_pretrained(tmp_path / "model")
    venv.create(tmp_path / "other", symlinks=True)
    for name, text in {"program": STARTS_OTHERS, "look": LOOKS_FOR_RUN, "sitecustomize": "MARK = 1"}.items():
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "temporary").mkdir()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    settings = {"folder": tmp_path, "PYTHONPATH": path, "TMPDIR": str(tmp_path / "temporary"), "OMP_NUM_THREADS": "1"}
    pythons = [sys.executable, tmp_path / "other/bin/python"]

    done = python(*RUN, "program.py", *pythons, **settings)
    assert done.returncode == -signal.SIGTERM, done.stderr
    environment = {**os.environ, "PYTHONPATH": path}
    by_hand = [subprocess.check_output([each, "look.py"], cwd=tmp_path, env=environment, text=True) for each in pythons]
    assert done.stdout == "".join([*by_hand, by_hand[0], "stopping\n"])  # none of them catches SIGTERM
    assert done.stderr.count("hf_fastnorm: patched LlamaForCausalLM") == 2
    # The two children that made one call share a report, and the one that made none has none.
    pids = re.findall(r"^LlamaForCausalLM from model \(pid (.*)\)$", done.stderr, re.MULTILINE)
    assert [len(each.split(",")) for each in pids[:3]] == [2, 1, 1] and len(set(pids)) == 3
    assert not [*(tmp_path / "temporary").glob("hf_fastnorm*")]


STOPS_ITS_CHILDREN = """
import faulthandler, os, signal, subprocess, sys, time

def is_caught():
    caught = next(line for line in open("/proc/self/status") if line.startswith("SigCgt"))
    return int(caught.split()[1], 16) >> 14 & 1

def status_of(child, stop=False):
    if not (pid := os.fork()):
        os._exit(child())
    if stop:
        os.kill(pid, signal.SIGTERM)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

def stop_at_once():
    return {status_of(lambda: time.sleep(2) or 0, stop=True) for _ in range(10)}

if sys.argv[1:]:
    faulthandler.register(signal.SIGTERM)  # a handler that the signal module does not know of
    from transformers import AutoModelForCausalLM, PreTrainedModel
    AutoModelForCausalLM.from_pretrained("model")
    signal.raise_signal(signal.SIGTERM)
    sys.exit(5)

print(stop_at_once())
from transformers import AutoModelForCausalLM, PreTrainedModel
print(status_of(is_caught))
model = AutoModelForCausalLM.from_pretrained("model")
print(stop_at_once(), signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(subprocess.run([sys.executable, __file__, "child"]).returncode)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")
def test_sigterm_does_to_a_child_what_it_would_without_run(tmp_path):
    small_model("llama").save_pretrained(tmp_path / "model")
    (tmp_path / "program.py").write_text(STOPS_ITS_CHILDREN)
    done = python(*RUN, "program.py", folder=tmp_path, OMP_NUM_THREADS="1")
    assert done.stdout.splitlines() == ["{-15}", "0", "{-15} set()", "5"], done.stderr


IS_STOPPED_TWICE = """
import os, runpy, signal, sys, time

def report():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.1)
    print("reported", flush=True)

runpy.run_path(sys.argv[1])["Ending"](report).watch()
signal.raise_signal(signal.SIGTERM)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_second_sigterm_does_not_lose_the_report(tmp_path):
    """`transformers serve` sends two after Ctrl-C."""
    done = python("-c", IS_STOPPED_TWICE, ROOT / "hf_fastnorm/cli/boot/ending.py", folder=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "reported\n"), done.stderr


IS_STOPPED_AS_IT_EXITS = """
import os, runpy, signal, sys, threading, time

def start_late(thread, start=threading.Thread.start):
    # SIGTERM comes before this thread has run. Any thread that the handler starts comes second.
    threading.Thread.start = lambda second: (start(thread), time.sleep(0.05), start(second))
    signal.raise_signal(signal.SIGTERM)
    start(thread)

runpy.run_path(sys.argv[1])["Ending"](lambda: (time.sleep(0.2), print("reported", flush=True))).watch()
threading.Thread.start = start_late
os._exit(0)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM")
def test_a_sigterm_during_the_exit_does_not_lose_the_report(tmp_path):
    """A pool sends one to a worker that it has just told to leave."""
    done = python("-c", IS_STOPPED_AS_IT_EXITS, ROOT / "hf_fastnorm/cli/boot/ending.py", folder=tmp_path)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "reported\n"), done.stderr


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_cannot_be_patched_is_loaded_even_so(strict, monkeypatch):
    class Model(torch.nn.Module):
        name_or_path = "folder"
        from_pretrained = _from_config = classmethod(lambda cls: cls())

    def fail(*_, **__):
        raise KeyError("ours")

    monkeypatch.setattr(loaded, "patch_model", fail)
    models = loaded.LoadedModels({"strict": strict}, (said := []).append)
    models.watch(Model)
    if strict:
        with pytest.raises(KeyError):
            Model.from_pretrained()
    else:
        assert isinstance(Model.from_pretrained(), Model) and not models.reports()
        assert said == ["hf_fastnorm: could not patch Model from folder, which runs as loaded (KeyError: 'ours')"]
