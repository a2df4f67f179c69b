"""The `hf-fastnorm` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from . import bench, check, run, sweep
from .console import spell_out_what_cannot_be_encoded

COMMANDS = {"bench": bench.main, "run": run.main, "sweep": sweep.main}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    spell_out_what_cannot_be_encoded()
    if arguments and arguments[0] in COMMANDS:
        return COMMANDS[arguments[0]](arguments[1:])
    return check.main(arguments)
