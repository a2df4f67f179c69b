"""One process under `hf-fastnorm run`: it waits for Transformers to be imported, and reports when it ends."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .ending import Ending
from .reports import SharedReports

ORDERS = "HF_FASTNORM_RUN"  # the variable that holds run.py's orders, as JSON
PYTHON = "HF_FASTNORM_PYTHON"  # and the one by which sitecustomize.py knows whether they are for this interpreter


def start() -> None:
    orders = json.loads(os.environ[ORDERS])
    orders.setdefault("main_process", os.getpid())
    os.environ[ORDERS] = json.dumps(orders)
    sys.meta_path.insert(0, _Process(orders))


class _Process:
    """As a finder of modules, it hears when the program imports Transformers' model class."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._is_searching = orders, False
        self._models: Any = None  # cli/loaded.py's LoadedModels
        self._reports = SharedReports(orders["shared_file"], orders["json"]) if orders["shared_file"] else None
        self._ending = Ending(self._report)
        if hasattr(os, "register_at_fork"):  # before `Ending`'s, which lets SIGTERM in
            os.register_at_fork(after_in_child=self._after_fork)
        if self._is_main():
            self._ending.watch()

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
            self._models = self._models or _loaded_models(self._orders["options"], self._announce)
            self._models.watch(module.PreTrainedModel)
            self._ending.watch()

        spec.loader.exec_module = execute_and_wrap
        return spec

    def _is_main(self) -> bool:
        return bool(self._orders["main_process"] == os.getpid())

    def _announce(self, line: str) -> None:
        self._ending.watch()  # again, in a child that was forked without a model
        if self._reports:
            self._reports.announce(line)

    def _after_fork(self) -> None:
        if not (self._models and self._models.note_fork()):
            self._ending.leave_sigterm_alone()

    def _report(self) -> None:
        models = self._models.reports() if self._models and self._reports else []
        if self._reports and (models or self._is_main()):
            self._reports.hand_in(models, self._is_main())


def _loaded_models(*arguments: Any) -> Any:
    if "hf_fastnorm" not in sys.modules and importlib.util.find_spec("hf_fastnorm") is None:  # run from a checkout
        sys.path.append(os.path.abspath(os.path.join(os.path.dirname(__file__), "..", "..", "..")))
    return importlib.import_module("hf_fastnorm.cli.loaded").LoadedModels(*arguments)
