"""`hf-fastnorm MODEL`: patches a model, and shows that it gives the same outputs and how much sooner."""

from __future__ import annotations

import argparse
import os
import shlex
import sys
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

import torch
from tqdm import tqdm

from .. import __version__, compare, patch_model, report, unpatch_model
from ..bench.architectures import ARCHITECTURES, random_model
from ..errors import ignoring
from ..patching.verify import Verification
from .console import DIFFERENT, FAILED, count, device, fail, first_line
from .inputs import Inputs, inputs_for
from .loading import Loaded, load
from .work import Workload, inference, memory_of, repeatable, training

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, TRAINING_TOKENS = 16, 128
PROMPTS = (
    "Why is the sky blue?",
    "My bread comes out dense and flat every time I bake it. What should I change first?",
    "The ferry stops running when the river freezes, and the nearest bridge is forty miles upstream. Each winter the "
    "village must therefore choose between the long drive and a risky walk across the ice. Sum that up in a few words.",
)


def main(arguments: list[str]) -> int:
    if mistake := _mistake_in(arguments):
        return fail(mistake)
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


def _mistake_in(arguments: list[str]) -> str | None:
    """Any first word would otherwise be taken for a model's name."""
    first, *rest = arguments or [""]
    if os.path.isdir(first) or first.startswith("-"):
        return None
    if first.endswith(".py") and (os.path.isfile(first) or "/" not in first):
        return f"{first} is no model. To run a script: hf-fastnorm run {shlex.join(arguments)}"
    if first in ("python", "python3"):
        return f"to run a script: hf-fastnorm run {shlex.join(rest)}"
    if first in ("check", "compare", "verify", "report"):
        return f"there is no command {first}. To check a model: hf-fastnorm {shlex.join(rest) or 'MODEL'}"
    if "/" not in first and (commands := get_close_matches(first, ("run", "bench", "sweep"), 1, cutoff=0.7)):
        return f"there is no command {first}. Did you mean: hf-fastnorm {shlex.join([*commands, *rest])}"
    if first in ARCHITECTURES:
        return f"{first} is no name on the Hub. For random weights: hf-fastnorm --random {shlex.join(arguments)}"
    return None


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
    parser.add_argument("--prompt", action="append", help="may be repeated (default: three, of different lengths)")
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
    model, prompts = loaded.model.train(options.train), options.prompt or PROMPTS
    generates = model.can_generate() and not options.train
    tokens = options.tokens or (TRAINING_TOKENS if options.train else NEW_TOKENS)
    new_tokens = tokens if generates else 0
    if options.tokens and not (options.train or generates):
        print("hf-fastnorm: this model does not generate, so --tokens counts only with --train", file=sys.stderr)
    batches = [inputs_for(loaded, prompts[0], options.batch, tokens if options.train else None)]
    if "input_ids" in batches[0] and not options.train:
        others = (inputs_for(loaded, prompt, options.batch) for prompt in prompts[1:])
        batches += [each for each in others if options.prompt or not _excess(model, each, new_tokens)]
    work = training(model, batches[0], tokens) if options.train else inference(model, batches, tokens)
    print(f"Inputs: {_shapes(batches)}; {str(model.dtype).removeprefix('torch.')} on {model.device}")
    print(f"Compared: {work.compared}\n", flush=True)

    try:
        verdict = _compare(patch_model(model), work, options.train)
    except (IndexError, RuntimeError) as error:
        excess = next(filter(None, (_excess(model, each, new_tokens) for each in batches)), None)
        if excess and not isinstance(error, torch.OutOfMemoryError):
            raise ValueError(excess) from error
        raise
    print(report(model), end="\n\n")
    if generates and loaded.tokenizer is not None:
        (sequences, _), *_ = inference(model, batches[:1], tokens).run(model)
        reply = loaded.tokenizer.decode(sequences[0, -tokens:], skip_special_tokens=True).strip()
        print(f"{prompts[0] if 'input_ids' in batches[0] else '(noise)'}\n> {reply}\n")
    print(str(verdict).replace("Outputs: different", "Outputs: DIFFERENT"), flush=True)
    if options.train:
        ours, theirs = memory_of(work, model) / 2**20, memory_of(work, unpatch_model(model)) / 2**20
        what = "at the peak" if model.device.type == "cuda" else "saved for the backward pass"
        print(f"Memory: {ours:,.1f} MiB {what}, against stock's {theirs:,.1f}")
    return verdict


def _shapes(batches: list[Inputs]) -> str:
    """As in "input_ids 1 x 8/20/45"."""
    shapes = {
        name: [each[name].shape for each in batches] for name, value in batches[0].items() if torch.is_tensor(value)
    }
    return ", ".join(
        f"{name} " + " x ".join("/".join(map(str, dict.fromkeys(sizes))) for sizes in zip(*each, strict=True))
        for name, each in shapes.items()
    )


def _excess(model: Any, inputs: Inputs, new_tokens: int) -> str | None:
    """A model with a table of positions fails past its end, with an error that does not say so."""
    length = new_tokens + (inputs["input_ids"].shape[-1] if "input_ids" in inputs else 0)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return f"it has {limit} positions, and --prompt and --tokens need {length}" if 0 < limit < length else None


def _compare(model: Any, work: Workload, has_gradients: bool) -> Verification:
    with tqdm(desc="Comparing and timing", unit=" runs", leave=False, disable=None) as progress:  # only on a terminal

        def run(model: Any) -> Any:
            progress.update()
            return work.run(model)

        verdict = compare(model, run, timed=True)
        if has_gradients and model.device.type == "cuda":  # that mode is slower, so it is not the one to time
            with ignoring(RuntimeError), repeatable():  # some operators have no such mode
                return replace(compare(model, run), _timing=verdict._timing)
        return verdict
