"""Servers under `hf-fastnorm run`, unedited and on loopback. Their models live in processes that they start."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
import torch
import transformers
from support import small_model
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGTERM and process groups")

PROMPT, NEW_TOKENS = "w5 w9 w70", 12


@pytest.fixture
def expected(tmp_path):
    """Saves a model, and gives the words of its reply without a patch."""
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    tokenizer.chat_template = "{{ messages[0].content }}"
    model = small_model("llama", eos_token_id=1)
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    reply = tokenizer.decode(model.generate(prompt, max_new_tokens=NEW_TOKENS)[0, prompt.shape[1] :]).split()
    assert len(reply) == NEW_TOKENS and len(set(reply)) > 1
    return reply


@contextmanager
def serving(*command, folder):
    """Gives a function that posts to the server. Afterwards the server is stopped by SIGTERM."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, deadline = folder / "log", time.monotonic() + 600

    def post(path, body):
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=600)
            try:
                connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
                return connection.getresponse().read().decode()
            except ConnectionRefusedError:
                time.sleep(0.2)
            finally:
                connection.close()

    run = [sys.executable, "-m", "hf_fastnorm", "run", "--json", "report.json"]
    command = [*run, *command, "--host", "127.0.0.1", "--port", str(port)]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with log.open("w") as out:
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out, start_new_session=True)
    try:
        yield post
        server.terminate()
        server.wait(120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


def replaying_processes(folder):
    reports, log = json.loads((folder / "report.json").read_text())["models"], (folder / "log").read_text()
    assert log.count("hf_fastnorm: patched LlamaForCausalLM") == len(reports) and "no report" not in log, log
    return {report["pid"] for report in reports if report["replay"]["replayed_calls"]}


@pytest.mark.skipif(transformers.__version__ < "5", reason="its command takes other options")
def test_transformers_serve(expected, tmp_path):
    request = {"model": "model", "messages": [{"role": "user", "content": PROMPT}], "max_tokens": NEW_TOKENS}
    with serving("transformers", "serve", "model", "--device", "cpu", folder=tmp_path) as post:
        reply = post("/v1/chat/completions", {**request, "temperature": 0})
        assert json.loads(reply)["choices"][0]["message"]["content"].split() == expected
    assert len(replaying_processes(tmp_path)) == 1


APP = """
import os, threading
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer, TextIteratorStreamer

app, model, tokenizer = FastAPI(), AutoModelForCausalLM.from_pretrained("model"), AutoTokenizer.from_pretrained("model")

@app.post("/")
def reply(request: dict):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    streamer.on_finalized_text(f"{os.getpid()} ")
    prompt = tokenizer(request.pop("prompt"), return_tensors="pt").input_ids
    threading.Thread(target=model.generate, args=[prompt], kwargs={"streamer": streamer, **request}).start()
    return StreamingResponse(streamer)
"""


def test_two_workers_that_stream_their_replies(expected, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    options = ["--workers", "2", "--timeout-worker-healthcheck", "600"]
    with serving("uvicorn", "app:app", *options, folder=tmp_path) as post:
        request = {"prompt": PROMPT, "max_new_tokens": NEW_TOKENS}
        first, *first_words = post("/", request).split()
        os.kill(int(first), signal.SIGSTOP)  # so that the other one takes the next request
        second, *second_words = post("/", request).split()
        os.kill(int(first), signal.SIGCONT)
    assert first_words == second_words == expected
    assert replaying_processes(tmp_path) == {int(first), int(second)}
