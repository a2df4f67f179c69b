"""Inside a process under `hf-fastnorm run`: patches each model that it loads or builds, and keeps track of them.

This is the one place that wraps something of Transformers'.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from torch import nn

from ..errors import describe, raise_if_foreign
from ..patching.model import is_disabled, patch_model
from ..patching.report import Draft


class _Loaded(NamedTuple):
    name: str
    model: weakref.ref[nn.Module]  # the program decides when it is freed
    draft: Draft  # keeps its counts beyond that
    at_fork: dict[str, Any] | None = None  # its report when this process inherited it


class LoadedModels:
    def __init__(self, options: dict[str, Any], announce: Callable[[str], None]) -> None:
        self._options, self._announce = options, announce  # the options are `patch_model`'s
        self._models: list[_Loaded] = []
        self._thread = threading.local()

    def watch(self, model_class: Any) -> None:
        for name in ("from_pretrained", "_from_config"):  # the Auto classes' `from_config` calls the second
            setattr(model_class, name, classmethod(self._patching(getattr(model_class, name).__func__)))

    def _patching(self, load: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(load)
        def load_and_patch(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(self._thread, "is_loading", False):  # a part of a model, which is patched with the whole
                return load(cls, *args, **kwargs)
            self._thread.is_loading = True
            try:
                loaded = load(cls, *args, **kwargs)
            finally:
                self._thread.is_loading = False
            self._patch(loaded[0] if isinstance(loaded, tuple) else loaded)  # a tuple with output_loading_info
            return loaded

        return load_and_patch

    def _patch(self, model: Any) -> None:
        name = " from ".join(filter(None, [type(model).__name__, str(model.name_or_path or "")]))
        try:
            patch_model(model, **self._options)
        except Exception as error:  # the program has not asked for the patch, and works without it
            raise_if_foreign(error)
            if self._options.get("strict"):
                raise
            self._announce(f"hf_fastnorm: could not patch {name}, which runs as loaded ({describe(error)})")
            return
        self._models.append(_Loaded(name, weakref.ref(model), Draft(model)))
        if not is_disabled():
            self._announce(f"hf_fastnorm: patched {name} (pid {os.getpid()})")

    def note_fork(self) -> bool:
        """Notes the counts of the models that a child has inherited, and says whether there is any.

        It reports one only if it calls it, which a data loader's worker does not.
        """
        alive = (each for each in self._models if each.model() is not None)
        self._models = [each._replace(at_fork=each.draft.finish().to_dict()) for each in alive]
        return bool(self._models)

    def reports(self) -> list[dict[str, Any]]:
        """As the entries of `run`'s JSON."""
        entries = []
        for name, reference, draft, at_fork in self._models:
            if at_fork is None or at_fork != draft.finish().to_dict():
                # A model that is still there may have been moved, wrapped or patched again since it was loaded.
                report = (draft if (model := reference()) is None else Draft(model)).finish()
                entries.append({"name": name, "pid": os.getpid(), **report.to_dict(), "text": str(report)})
        return entries
