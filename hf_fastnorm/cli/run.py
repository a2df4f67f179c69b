"""`hf-fastnorm run`: runs a program unchanged, and patches each model in all of its processes.

The program gets a new interpreter, as if it had been started by hand. This one has imported torch already, so a
program that sets OMP_NUM_THREADS or the like before its own import would come too late here.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from .. import at_start
from ..patching.choose import KINDS
from ..patching.model import HUB_KERNELS
from .boot.process import ORDERS, PYTHON
from .console import fail, output_path

BOOT = Path(__file__).parent / "boot"
RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "hf-fastnorm run",
        usage="%(prog)s [options] (SCRIPT | COMMAND | -m MODULE) [ARGUMENT ...]",
        description="Run a Python program unchanged, and patch each model that it or its child processes get from "
        "from_pretrained or from_config. At the end the report goes to stderr. The exit status is the program's.",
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
        parser.error("name a script, an installed command, or a module after -m")
    if not is_module:
        if (script := _script(program[0])) is None:
            return fail(f"{program[0]} is neither a script nor a command of {sys.executable}. {_advice(program[0])}")
        program[0] = script
    if sys.flags.ignore_environment or sys.flags.no_site:
        return fail("run needs PYTHONPATH and the site module: start Python without -E, -I and -S")
    command = [sys.executable, *_interpreter_options(), *(["-m"] if is_module else []), *program]
    try:
        environment = _environment(options, path)
    except OSError as error:
        return fail(f"there is nowhere to keep the report: {error}")
    return _become(command, environment)


def _script(name: str) -> str | None:
    """What Python is to run: the name itself, or the file of an installed command such as `torchrun`."""
    if Path(name).exists() and (not Path(name).is_dir() or Path(name, "__main__.py").exists()):
        return name
    if entry_points(group="console_scripts", name=name):
        return shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return None


def _advice(command: str) -> str:
    if re.fullmatch(r"python[\d.]*", command):
        return f"Leave `{command}` out: run SCRIPT"
    return "For a module: run -m MODULE. In a shell script, put `hf-fastnorm run` in the place of `python`."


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
    json_file = str(report_path.absolute()) if report_path else None
    # After a launcher, each rank has a `run` of its own, and only the first reports.
    is_first_rank = next(filter(None, map(os.environ.get, RANK_VARIABLES)), "0") == "0"
    orders = {"options": options, "json": json_file, "shared_file": _shared_file(json_file) if is_first_rank else None}
    return {
        **at_start.ENVIRONMENT,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), at_start.ENVIRONMENT.get("PYTHONPATH")])),
        ORDERS: json.dumps(orders),
        PYTHON: repr((sys.prefix, sys.hexversion)),
    }


def _shared_file(json_file: str | None) -> str:
    """An empty or missing file that the processes add their reports to. /dev/stdout and the like will not do."""
    if json_file and not os.path.islink(json_file) and (os.path.isfile(json_file) or not os.path.exists(json_file)):
        if os.path.exists(json_file):
            os.truncate(json_file, 0)
        return json_file
    descriptor, path = tempfile.mkstemp(".json", "hf_fastnorm-")
    os.close(descriptor)
    return path


def _become(command: list[str], environment: dict[str, str]) -> int:
    if sys.platform == "win32":  # it has no true exec. Ctrl-C reaches the program by itself.
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.run(command, env=environment).returncode
    if sys.platform == "linux" and at_start.CORES:
        os.sched_setaffinity(0, at_start.CORES)
    os.execve(command[0], command, environment)
