"""The `hf-fastnorm` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from . import bench, check, run
from .console import spell_out_what_cannot_be_encoded


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    spell_out_what_cannot_be_encoded()
    if arguments[:1] == ["bench"]:
        return bench.main(arguments[1:])
    return run.main(arguments[1:]) if arguments[:1] == ["run"] else check.main(arguments)
