"""The `hf-fastnorm` command."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ..bench import results
from ..bench.architectures import ARCHITECTURES, random_model
from ..bench.plot import plot
from ..bench.run import PARTS, run
from ..bench.timing import OURS
from . import demo

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DIFFERENT, FAILED = 1, 2  # exit statuses


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    return _bench(arguments[1:]) if arguments[:1] == ["bench"] else _demo(arguments)


def _device(name: str) -> torch.device:
    if name == "auto":  # Apple's GPUs have no kernels, so there the CPU is best
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name}: {_first_line(error)}") from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def _output_path(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return Path(text)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _fail(message: str) -> int:
    print(f"hf-fastnorm: {message}", file=sys.stderr)
    return FAILED


def _demo(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hf-fastnorm",
        description="Patch a model, run it both ways, and say whether the outputs are identical and how much faster.",
        epilog="See also `hf-fastnorm bench --help`. Exit status: 0 identical, 1 different, 2 could not run.",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("model", nargs="?", help=f"a Hub name or a folder (default: {DEFAULT_MODEL})")
    source.add_argument("--random", choices=ARCHITECTURES, help="build this architecture with random weights, offline")
    parser.add_argument("--device", type=_device, default="auto", help="cpu, cuda or cuda:N (default: the best)")
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help="default: the checkpoint's, or bfloat16"
    )
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=_count, default=32, help="how many to generate (default: 32)")
    options = parser.parse_args(arguments)

    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    name, dtype = options.random or options.model or DEFAULT_MODEL, options.dtype and getattr(torch, options.dtype)
    try:
        if options.random:
            model, tokenizer = random_model(name, options.device, dtype or torch.bfloat16), None
        else:
            model, tokenizer = demo.load(name, options.device, dtype)
    except Exception as error:  # the Hub, the file formats and each model have kinds of their own
        return _fail(f"cannot load {name}: {_first_line(error)}")
    try:
        return 0 if demo.show(model, tokenizer, options.prompt, options.tokens) else DIFFERENT
    except Exception as error:  # a traceback would exit with 1, which means different outputs
        return _fail(f"cannot run {name}: {type(error).__name__}: {_first_line(error)}")


def _bench(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hf-fastnorm bench", description="Time hf_fastnorm against stock PyTorch and its peers."
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--device", type=_device, default="auto", help="cpu, cuda or cuda:N (default: the best)")
    parser.add_argument("--only", default="*", metavar="GLOB", help="only the cases whose names match")
    parser.add_argument("--json", type=_output_path, metavar="FILE", help="write the results here")
    parser.add_argument(
        "--plot", type=_output_path, metavar="FILE", help="draw a chart (.png, .svg or .pdf); needs matplotlib"
    )
    parser.add_argument("--load", type=Path, metavar="FILE", help="measure nothing: print, and plot, these results")
    options = parser.parse_args(arguments)
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"no part is called {unknown[0]!r}: choose from {', '.join(PARTS)}")
    if options.load and (options.parts or options.json or options.only != "*"):
        parser.error("--load measures nothing, so it takes no parts, --only or --json")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error("--plot takes a .png, .svg or .pdf file")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        return _fail("--plot needs matplotlib: install it")

    try:
        if options.load:
            found = results.load(options.load)
        else:
            if options.device.type == "cuda":
                torch.cuda.set_device(options.device)
            found = run(options.parts or list(PARTS), options.device, options.only, options.json)
        print(results.markdown(found), end="")
        if options.plot:
            plot(found, options.plot)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        return _fail(_first_line(error))
    return 0 if options.load or all(case["contenders"][OURS]["identical"] for case in found["cases"]) else DIFFERENT
