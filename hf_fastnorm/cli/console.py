"""What the subcommands share: kinds of argument, exit statuses, and messages."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import torch

DIFFERENT, FAILED = 1, 2  # exit statuses


def device(name: str) -> torch.device:
    if name == "auto":  # Apple's GPUs have no kernels, so there the CPU is best
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"cannot use {name}: {first_line(error)}") from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def output_path(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return Path(text)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def fail(message: str) -> int:
    print(f"hf-fastnorm: {message}", file=sys.stderr)
    return FAILED
