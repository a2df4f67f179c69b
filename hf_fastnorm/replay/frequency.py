"""Whether a shape comes often enough to be worth recording."""

from __future__ import annotations

from collections import Counter, deque

import torch

from .stack import ALLOWANCE, WATCH_COST, Stack, Verdict

# A shape is observed when it has come this often among a layer's latest calls, and recorded at the next.
RECENT_CALLS, OFTEN_LATELY = 8, 3
OFTEN_IN_ALL = 16
MOST_COUNTED = 1024  # shapes


class Frequency:
    """One layer's counts. In a call of the model, the first layer to find a shape rare spares the others the work."""

    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._recent: deque[torch.Size] = deque(maxlen=RECENT_CALLS)
        self._seen: Counter[torch.Size] = Counter()
        self._heeded = stack.verdict  # once each, since the layer that gave it may never be called again

    def is_often(self, size: torch.Size) -> bool:
        self._recent.append(size)
        verdict = self._stack.verdict
        if verdict is self._heeded or verdict.size != size:
            seen = self._seen[size] + 1
            self._heeded = self._stack.verdict = verdict = Verdict(size, seen, self._judge(size, seen))
            return verdict.is_often
        self._heeded = verdict
        # The first may be a part that runs twice in each call, as some models' rotary tables do.
        return verdict.is_often and self._judge(size, verdict.seen)

    def _judge(self, size: torch.Size, seen: int) -> bool:
        stack = self._stack
        if len(self._seen) > MOST_COUNTED:
            self._seen.clear()
        self._seen[size] = seen
        if self._recent.count(size) >= (2 if stack.always else OFTEN_LATELY):
            return True
        # The allowance is for streaks, which are likely to go on. Other shapes wait until they have been paid for.
        return seen >= OFTEN_IN_ALL and (stack.credit > ALLOWANCE + 2 * WATCH_COST or size in stack.shapes)
