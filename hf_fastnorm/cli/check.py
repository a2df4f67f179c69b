"""`hf-fastnorm MODEL`: patches a model, and shows that it gives the same outputs and how much sooner."""

from __future__ import annotations

import argparse
import os
import shlex
import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from .. import __version__, compare, patch_model, report
from ..bench.architectures import ARCHITECTURES, random_model
from ..bench.peers import sharing_weights
from ..bench.results import duration, speed_over
from ..bench.timing import OURS, STOCK, time_in_turn, wall_clock
from ..errors import ignoring
from ..patching.verify import Verification
from .console import DIFFERENT, FAILED, count, device, fail, first_line
from .inputs import inputs_for
from .loading import Loaded, load
from .work import Workload, inference, memory_of, repeatable, training

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, TRAINING_TOKENS = 32, 128


def main(arguments: list[str]) -> int:
    if arguments and arguments[0].endswith(".py") and os.path.isfile(arguments[0]):
        return fail(f"{arguments[0]} is no model. To run a script: hf-fastnorm run {shlex.join(arguments)}")
    options = _parser().parse_args(arguments)

    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device)
    name, dtype = options.random or options.model or DEFAULT_MODEL, options.dtype and getattr(torch, options.dtype)
    try:
        if options.random:
            loaded = Loaded(random_model(name, options.device, dtype or torch.bfloat16))
        else:
            loaded = load(name, options.device, dtype, options.trust_remote_code)
    except Exception as error:  # the Hub, the file formats and each model have kinds of their own
        return fail(f"cannot load {name}: {first_line(error)}")
    transformers.logging.set_verbosity_error()  # from here on it would warn of our settings, and at every call
    try:
        verdict = _check(loaded, options)
    except Exception as error:  # a traceback would exit with 1, which means different outputs
        return fail(f"cannot run {name}: {type(error).__name__}: {first_line(error)}")
    return 0 if verdict.identical else DIFFERENT if verdict.stock_repeats else FAILED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "hf-fastnorm",
        description="Patch a model, run it both ways, and say whether the outputs are identical and how much faster.",
        epilog="See also the --help of `hf-fastnorm run`, `bench` and `sweep`. "
        "Exit status: 0 identical, 1 different, 2 could not tell.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "model", nargs="?", help=f"a model or a PEFT adapter, by Hub name or folder (default: {DEFAULT_MODEL})"
    )
    source.add_argument("--random", choices=ARCHITECTURES, help="build this architecture with random weights, offline")
    parser.add_argument("--device", type=device, default="auto", help="cpu, cuda or cuda:N (default: the best)")
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help="default: the checkpoint's, or bfloat16"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument(
        "--tokens",
        type=count,
        help=f"how many to generate (default: {NEW_TOKENS}), or to train on in each row ({TRAINING_TOKENS})",
    )
    parser.add_argument("--batch", type=count, default=1, help="rows in a batch (default: 1)")
    parser.add_argument("--train", action="store_true", help="check a forward and backward pass: gradients, memory")
    parser.add_argument("--trust-remote-code", action="store_true", help="run the Python code that the model brings")
    parser.add_argument("--version", action="version", version=f"hf_fastnorm {__version__}")
    return parser


def _check(loaded: Loaded, options: argparse.Namespace) -> Verification:
    stock = loaded.model.train(options.train)
    tokens = options.tokens or (TRAINING_TOKENS if options.train else NEW_TOKENS)
    if options.tokens and not (options.train or stock.can_generate()):
        print("hf-fastnorm: this model does not generate, so --tokens counts only with --train", file=sys.stderr)
    inputs = inputs_for(loaded, options.prompt, options.batch, tokens if options.train else None)
    work = (training if options.train else inference)(stock, inputs, tokens)
    patched = patch_model(sharing_weights(stock))

    with _progress("First calls", work.calls) as progress:
        for _ in range(work.calls):  # enough for a forward pass to be replayed
            first = _counting(work.run, progress)(patched)
    print(report(patched), end="\n\n", flush=True)
    if stock.can_generate() and not options.train and loaded.tokenizer is not None:
        reply = loaded.tokenizer.decode(first[0][0, -tokens:], skip_special_tokens=True).strip()
        print(f"{options.prompt if 'input_ids' in inputs else '(noise)'}\n> {reply}\n")
    del first
    shapes = (f"{name} {' x '.join(map(str, each.shape))}" for name, each in inputs.items() if torch.is_tensor(each))
    print(f"Inputs: {', '.join(shapes)}; {str(stock.dtype).removeprefix('torch.')} on {stock.device}", flush=True)

    stock.zero_grad()
    verdict = _compare(patched, work, options.train)
    words = str(verdict).replace("different", "DIFFERENT", 1) if not verdict.identical else verdict
    print(f"Outputs: {words} ({work.compared}; {verdict.kernel_calls:,} kernel calls)", flush=True)
    _show_speed({STOCK: stock, OURS: patched}, work)
    if options.train:
        theirs, ours = (memory_of(work, model) / 2**20 for model in (stock, patched))
        what = "at the peak" if stock.device.type == "cuda" else "saved for the backward pass"
        print(f"Memory: {ours:,.1f} MiB {what}, against stock's {theirs:,.1f}")
    return verdict


def _compare(model: Any, work: Workload, has_gradients: bool) -> Verification:
    with _progress("Comparing", 3) as progress:
        if has_gradients and model.device.type == "cuda":
            with ignoring(RuntimeError), repeatable():  # some operators have no such mode
                return compare(model, _counting(work.run, progress))
            progress.reset()
        return compare(model, _counting(work.run, progress))


def _show_speed(models: dict[str, Any], work: Workload) -> None:
    # A GPU waits for the host, whose speed varies from call to call.
    pairs = 5 if models[STOCK].device.type == "cpu" else 15
    clock = wall_clock(work.calls, warm_ups=0)
    times: dict[str, Any] = {name: {"microseconds": []} for name in models}
    with _progress("Timing", 2 * pairs) as progress:
        samplers = {name: _counting(clock(_called_on(work, model)), progress) for name, model in models.items()}
        time_in_turn(samplers, pairs, times)
    speed = speed_over({"contenders": times}, OURS, STOCK)
    theirs = duration(statistics.median(times[STOCK]["microseconds"]))
    print(f"Speed: {speed:.2f}x stock, which takes {theirs} (median of {pairs} interleaved pairs)", flush=True)


def _called_on(work: Workload, model: Any) -> Callable[[int], Any]:
    return lambda call: work.run(model)


def _progress(title: str, runs: int) -> tqdm:
    """Shown only on a terminal."""
    return tqdm(desc=title, total=runs, unit="run", leave=False, disable=None)


def _counting(function: Callable[..., Any], progress: tqdm) -> Callable[..., Any]:
    def counted(*args: Any) -> Any:
        result = function(*args)
        progress.update()
        return result

    return counted
