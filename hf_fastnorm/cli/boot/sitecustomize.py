"""Python runs this before a program that `hf-fastnorm run` has started.

It imports neither torch nor Transformers: the program may have settings to make first. And it leaves no trace in
the path or the environment, so the program's own child processes run as they always did.
"""

from __future__ import annotations

import atexit
import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FOLDER = os.path.dirname(__file__)
_RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_NOTHING_PATCHED = (
    "hf_fastnorm: nothing was patched: this process never called from_pretrained. "
    "If it starts others that do, put `run` after the launcher: torchrun -m hf_fastnorm run SCRIPT"
)


class _Run:
    """As a finder of modules, it hears when the program imports Transformers' model class."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._process = orders, os.getpid()
        self._is_first_rank = next(filter(None, map(os.environ.get, _RANK_VARIABLES)), "0") == "0"
        self._is_searching = False
        self._models: Any = None  # cli/loaded.py's LoadedModels

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "transformers.modeling_utils" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_wrap(module: ModuleType) -> None:
            execute(module)
            self._models = self._models or _loaded_models(self._orders["options"])
            self._models.watch(module.PreTrainedModel)

        spec.loader.exec_module = execute_and_wrap
        return spec

    def finish(self) -> None:
        if not self._is_first_rank or os.getpid() != self._process:  # a forked child inherits this call
            return
        reports = self._models.reports() if self._models else []
        if path := self._orders["json"]:
            models = [{"name": name, **report.to_dict()} for name, report in reports]
            with open(path, "w", encoding="utf-8") as file:
                json.dump({"format": 1, "models": models}, file, indent=1)
        else:
            for name, report in reports:
                print(f"\n{name}\n{report}", file=sys.__stderr__)
        if not reports:
            print(_NOTHING_PATCHED, file=sys.__stderr__)


def _loaded_models(options: dict[str, Any]) -> Any:
    if "hf_fastnorm" not in sys.modules and importlib.util.find_spec("hf_fastnorm") is None:  # run from a checkout
        sys.path.append(os.path.abspath(os.path.join(_FOLDER, "..", "..", "..")))
    return importlib.import_module("hf_fastnorm.cli.loaded").LoadedModels(options)


def _start() -> None:
    orders = json.loads(os.environ.pop("HF_FASTNORM_RUN"))
    sys.path.remove(_FOLDER)
    if orders["python_path"] is None:
        del os.environ["PYTHONPATH"]
    else:
        os.environ["PYTHONPATH"] = orders["python_path"]
    run = _Run(orders)
    sys.meta_path.insert(0, run)
    atexit.register(run.finish)

    # The installation may have a file of this name too.
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
