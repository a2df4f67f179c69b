"""Decides whether a call of a loss is served, and counts it for the report."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from ..errors import Declined
from ..modes import without_modes
from ..runtime import checkpoints
from ..runtime.planner import Options
from ..runtime.plans import Wording, follow, refusal


class LossTally(NamedTuple):
    options: Options
    calls: Counter[str]  # by how they were served

    def fall_back(self, reason: object) -> None:
        """Raises if the options are strict."""
        follow(refusal(reason, Wording(subject="the loss"), self.options), (), self.calls)

    def deciding(self, decider: Hashable, require: Callable[[], None]) -> AbstractContextManager[object]:
        """Around the call. What it gives is true if that is to be served. `require` raises `Declined` if not.

        A checkpoint's recomputation must save what its forward pass saved, whatever modes or hooks have come or gone.
        """
        entry = checkpoints.entry_for(decider)
        is_bound = entry is not None and entry.is_binding
        reason = entry.read() if entry is not None and is_bound else _objection(require)
        if entry is not None:
            entry.write(reason and checkpoints.NOT_IN_FORWARD)
        if reason:
            self.fall_back(reason)
            return nullcontext(False)
        return without_modes() if is_bound else nullcontext(True)


def _objection(require: Callable[[], None]) -> str | None:
    try:
        require()
    except Declined as reason:
        return str(reason)
    return None
