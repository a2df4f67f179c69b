"""Cases that time the jobs of jobs.py, with a fresh process for each contender.

The processes live side by side and take turns, a few requests at a time, so that a drift in the host's speed hits all.
"""

from __future__ import annotations

import hashlib
import importlib.util
import math
import multiprocessing
import pkgutil
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch

from .. import patch_model, report
from .architectures import ARCHITECTURES, with_lora
from .decoding import NO_REPLAY
from .jobs import JOBS, LONGEST_PROMPT, LONGEST_REPLY, Batch, inputs_for
from .models import cache_keyword, compile_config, new_model
from .operations import Cases
from .peers import COMPILED
from .timing import OURS, STOCK, Entries, synchronise

PEERS = {"compile": COMPILED, "no-replay": NO_REPLAY}
# Inductor's CUDA graphs belong to the thread that made them, and a static cache for cross-attention has a new shape for
# each source.
NOT_COMPILED = ("stream", "beams")
PASSES = {"first pass": 0, "new lengths": 1, "the same again": 1}  # with the seed of their lengths
TURNS = 20  # in a pass, at most

# Where we trace, plan, check and capture. The time inside these and `patch_model` is our start-up.
START_UP = (
    "hf_fastnorm.runtime.region:Region._trace",
    "hf_fastnorm.runtime.plans:Plans.make",
    "hf_fastnorm.replay.replayer:Replayer._trace",
    "hf_fastnorm.replay.player:Player.rehearse",
    "hf_fastnorm.replay.replayer:Replayer._judge",
    "hf_fastnorm.replay.cuda.segments:_Cutter.cut",
    "hf_fastnorm.replay.attention.buckets:Buckets._load",
    "hf_fastnorm.replay.cuda.cache:Segment._capture",
    "hf_fastnorm.runtime.autograd:_PlannedNode._plan",
)


class Traffic(NamedTuple):
    """What to measure."""

    jobs: Sequence[str] = tuple(JOBS)
    models: Sequence[str] = ()  # each serves the jobs that it can. Without any, those that suit the device.
    dtype: torch.dtype | None = None
    peers: Sequence[str] = ("compile",)
    scale: float = 1  # of the number of requests
    cudnn: bool = True  # whether attention may use it


class Stopwatch:
    """Adds up the time inside some functions, which may call one another."""

    seconds, _is_running = 0.0, False

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._is_running:
                return function(*args, **kwargs)
            self._is_running, start = True, time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._is_running, self.seconds = False, self.seconds + time.perf_counter() - start

        return timed


class Contender:
    """One contender's model. Its first turn includes patching or compiling."""

    def __init__(self, name: str, job: str, model: Any) -> None:
        self._name, self._job, self._model = name, JOBS[job], model
        self._options: dict[str, Any] = {}
        self._device, self._is_prepared, self.start_up = model.device, False, Stopwatch()
        if self._job.kind == "training":
            learning = [each for each in with_lora(model).train().parameters() if each.requires_grad]
            self._options["optimiser"] = torch.optim.AdamW(learning, lr=0.0, fused=True)
        self._serve(Batch([3], units=2))  # what torch and Transformers set up once is nobody's cost

    def take_turn(self, requests: list[Batch]) -> tuple[float, list[bytes]]:
        """The seconds that the requests took, and a digest of each one's results."""
        start = time.perf_counter()
        if not self._is_prepared:
            self._prepare()
        preparing = time.perf_counter() - start
        seconds, digests = zip(*map(self._serve, requests), strict=True)
        return preparing + sum(seconds), [*digests]

    def remarks(self) -> dict[str, int]:
        """So far."""
        if self._name not in (OURS, NO_REPLAY):
            return {}
        held = report(self._model).to_dict()["replay"]["held_bytes"]
        return {"start_up_microseconds": round(self.start_up.seconds * 1e6), "held_bytes": held}

    def _serve(self, request: Batch) -> tuple[float, bytes]:
        inputs = inputs_for(request, self._device, pads_left=self._job.kind == "generation")
        torch.manual_seed(0)
        synchronise()
        start = time.perf_counter()
        with torch.no_grad():
            results = self._job.serve(self._model, inputs, request.units, self._options)
        synchronise()
        seconds = time.perf_counter() - start
        data = (each.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes() for each in results)
        return seconds, hashlib.sha256(b"".join(data)).digest()

    def _prepare(self) -> None:
        from transformers import StaticCache

        model, kind, self._is_prepared = self._model, self._job.kind, True
        if self._name in (OURS, NO_REPLAY):
            self.start_up.around(patch_model)(model, replay=self._name == OURS and "auto")
        elif self._name == COMPILED and kind == "encoding":
            self._model = torch.compile(model, dynamic=True, mode="reduce-overhead")
        elif self._name == COMPILED and kind == "training":
            for layer in model.model.layers:
                layer.compile(dynamic=True)
        elif self._name == COMPILED and model.config.is_encoder_decoder:
            self._options = {"cache_implementation": "static", "compile_config": compile_config()}
            self._options["max_cache_len"] = 2 * LONGEST_REPLY
        elif self._name == COMPILED:  # given a static cache, Transformers compiles each step
            self._options[cache_keyword(model)] = StaticCache(
                model.config, max_cache_len=LONGEST_PROMPT + LONGEST_REPLY
            )
            self._options["compile_config"] = compile_config()


_contender: Contender  # of this process


def _start(name: str, job: str, load: Callable[[], Any], device: torch.device, threads: int, cudnn: bool) -> None:
    global _contender
    import transformers

    transformers.logging.set_verbosity_error()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    torch.set_num_threads(threads)
    torch.backends.cuda.enable_cudnn_sdp(cudnn)
    _contender = Contender(name, job, load())
    for owner, _, attribute in (each.rpartition(".") for each in START_UP):
        holder = pkgutil.resolve_name(owner)
        setattr(holder, attribute, _contender.start_up.around(getattr(holder, attribute)))


def _ask(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_contender, *arguments)


def _measure(job: str, load: Callable[[], Any], count: int, device: torch.device, traffic: Traffic) -> list[Entries]:
    """For each pass."""
    names = [STOCK, OURS, *(PEERS[each] for each in traffic.peers if each != "compile" or job not in NOT_COMPILED)]
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in names}
        setting = job, load, device, torch.get_num_threads(), traffic.cudnn
        for started in [process.submit(_start, name, *setting) for name, process in processes.items()]:
            started.result()
        passes = [_one_pass(processes, JOBS[job].draw(random.Random(seed), count)) for seed in PASSES.values()]
    return judged(passes)


def _one_pass(processes: dict[str, ProcessPoolExecutor], requests: list[Batch]) -> Entries:
    names, size = [*processes], math.ceil(len(requests) / TURNS)
    seconds, digests = dict.fromkeys(names, 0.0), {name: list[bytes]() for name in names}
    for start in range(0, len(requests), size):
        for name in names:
            took, made = processes[name].submit(_ask, Contender.take_turn, requests[start : start + size]).result()
            seconds[name] += took
            digests[name] += made
        names.reverse()
    units = sum(request.units for request in requests)
    return {
        name: {"identical": digests[name], "microseconds": [round(seconds[name] * 1e6 / units, 1)]}
        | process.submit(_ask, Contender.remarks).result()
        for name, process in processes.items()
    }


def judged(passes: list[Entries]) -> list[Entries]:
    """Turns each "identical" from digests into a verdict. Other bits say nothing unless stock repeats its own."""
    stock_repeats = passes[1][STOCK]["identical"] == passes[2][STOCK]["identical"]
    for entries in passes:
        expected = entries[STOCK]["identical"]
        for entry in entries.values():
            entry["identical"] = entry["identical"] == expected or (False if stock_repeats else None)
    for entry in (*passes[1].values(), *passes[2].values()):
        entry.pop("start_up_microseconds", None)
    return passes


def _models_for(job: str, device: torch.device, traffic: Traffic) -> list[tuple[str, torch.dtype]]:
    on_gpu, encodes = device.type == "cuda", JOBS[job].kind == "encoding"
    if only := JOBS[job].model:
        names = [only] if only in traffic.models or (on_gpu and not traffic.models) else []
    elif traffic.models:
        general = (name for name in traffic.models if all(name != each.model for each in JOBS.values()))
        names = [name for name in general if (ARCHITECTURES[name][0] == "bert") == encodes]
    elif on_gpu:
        names = ["minilm-l6"] * (job == "queries") + ["bert-base"] if encodes else ["qwen3-0.6b"]
    else:
        names = ["minilm-l6" if encodes else "smollm2-135m"]
    # MiniLM is published, and mostly run, in float32.
    return [
        (each, traffic.dtype or (torch.bfloat16 if on_gpu and each != "minilm-l6" else torch.float32)) for each in names
    ]


def traffic_cases(device: torch.device, traffic: Traffic = Traffic()) -> Cases:  # noqa: B008
    for job in (each for each in traffic.jobs if each != "lora" or importlib.util.find_spec("peft")):
        count = math.ceil(traffic.scale * (JOBS[job].on_gpu if device.type == "cuda" else JOBS[job].on_cpu))
        for name, dtype in _models_for(job, device, traffic):
            measured = cache(partial(_measure, job, partial(new_model, name, device, dtype), count, device, traffic))
            title = (
                f"{job} x {count}, {name} in {str(dtype).removeprefix('torch.')}{', no cuDNN' * (not traffic.cudnn)}"
            )
            for index, which in enumerate(PASSES):
                yield f"{title}: {which}", partial(_one_of, measured, index)


def _one_of(measured: Callable[[], list[Entries]], index: int) -> Entries:
    return measured()[index]
