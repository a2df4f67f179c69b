"""The `hf-fastnorm` command."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

from . import bench, check, run, sweep

COMMANDS = {"bench": bench.main, "run": run.main, "sweep": sweep.main}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # A model's reply may hold any character, and Windows gives a redirected output its old code page.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if arguments and arguments[0] in COMMANDS:
        return COMMANDS[arguments[0]](arguments[1:])
    return check.main(arguments)
