"""`hf-fastnorm run`: runs a program unchanged, and patches each model that it loads.

The program gets a new interpreter, as if it had been started by hand. This one has imported torch already, so a
program that sets OMP_NUM_THREADS or the like before its own import would come too late here.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

from .. import at_start
from ..patching.choose import KINDS
from ..patching.model import HUB_KERNELS
from .console import fail, output_path

BOOT = Path(__file__).parent / "boot"
ORDERS = "HF_FASTNORM_RUN"  # the variable that boot/sitecustomize.py reads
LAUNCHERS = {"torchrun": "torchrun", "accelerate": "accelerate launch"}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hf-fastnorm run",
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program unchanged, and patch each model that it loads with from_pretrained. "
        "At the end the report goes to stderr. The exit status is the program's.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # so those of `patch_model` hold
    )
    parser.add_argument("--json", type=output_path, metavar="FILE", help="write the report here instead")
    parser.add_argument("--strict", action="store_true", help="raise where a call would fall back")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="modules to leave alone")
    parser.add_argument("--fuse", type=_kinds, metavar="KINDS", help=f"default: {','.join(KINDS)}")
    parser.add_argument("--no-replay", dest="replay", action="store_false", help="never replay a layer")
    parser.add_argument("--hub-kernels", choices=HUB_KERNELS, help="default: replace")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = vars(parser.parse_args(arguments))
    program, is_module, path = (options.pop(name, None) for name in ("program", "is_module", "json"))
    program = program[1:] if program and program[0] == "--" else program
    if not program:
        parser.error("name a script, or a module after -m")
    if not is_module and not Path(program[0]).exists():
        return fail(f"there is no file {program[0]}. {_advice(program[0])}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        return fail("run needs PYTHONPATH and the site module: start Python without -E, -I and -S")
    command = [sys.executable, *_interpreter_options(), *(["-m"] if is_module else []), *program]
    return _become(command, _environment(options, path))


def _advice(command: str) -> str:
    if re.fullmatch(r"python[\d.]*", command):
        return f"Leave `{command}` out: run SCRIPT"
    if command in LAUNCHERS:
        return f"Put `run` after the launcher: {LAUNCHERS[command]} -m hf_fastnorm run SCRIPT"
    return "For an installed command, name its module: run -m MODULE"


def _kinds(text: str) -> list[str]:
    kinds = [kind.strip() for kind in text.split(",") if kind.strip()]
    if not set(kinds) <= set(KINDS):
        raise argparse.ArgumentTypeError(f"takes some of {','.join(KINDS)}, not {text!r}")
    return kinds


def _interpreter_options() -> list[str]:
    """Those that this process got, such as the -u from torchrun."""
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if options[-1:] == ["hf_fastnorm"]:
        *options, flag, _ = options
        return options if flag == "-m" else [*options, flag.removesuffix("m")]
    return options[:-1] if sys.argv[0] != "-c" else options[:-2]


def _environment(options: dict[str, Any], report_path: Path | None) -> dict[str, str]:
    own_path = at_start.ENVIRONMENT.get("PYTHONPATH")
    orders = {"options": options, "json": report_path and str(report_path.absolute()), "python_path": own_path}
    path = os.pathsep.join(filter(None, [str(BOOT), own_path]))
    return {**at_start.ENVIRONMENT, "PYTHONPATH": path, ORDERS: json.dumps(orders)}


def _become(command: list[str], environment: dict[str, str]) -> int:
    if sys.platform == "win32":  # it has no true exec. Ctrl-C reaches the program by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.run(command, env=environment).returncode
    if sys.platform == "linux" and at_start.CORES:
        os.sched_setaffinity(0, at_start.CORES)
    os.execve(command[0], command, environment)
