"""The top of a report: what share of calls was sped up, and what to do if that is small."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..replay.replayer import NOT_REPLAYED
from .bypass import BYPASSED
from .counts import Totals
from .forwards import IN_TRAINING, WITH_GRADIENTS
from .replay_report import IN_PARTS, Layer, replayed_calls

SMALL_SHARE, MAX_ADVICE = 0.5, 2

# By some words of the reason why calls were not sped up. For other reasons there is nothing to do.
_ADVICE = {
    WITH_GRADIENTS: "Unless you are training, call the model under torch.no_grad().",
    "draws random numbers": "Unless you want dropout, call model.eval().",
    "not come often enough": "Keep calling the model: replay starts after a few calls.",
    "a part is excluded": "Leave kernels out with fuse=, since exclude= also stops replay.",
    "changes too often": "Set HF_FASTNORM_DEBUG=1 to see what changes between calls.",
    "replaced its `forward`": "Undo what has replaced a module's `forward`, then patch again.",
    "float64": "Use float32, bfloat16 or float16.",
    "install a C++ compiler": "Install GCC or Clang, then reinstall hf_fastnorm.",
    "failed the self-check": 'If other bits will do, patch with numerics="batch_invariant".',
}


class Summary(NamedTuple):
    totals: Totals
    layers: list[Layer]
    held_bytes: int
    is_training: bool
    is_bypassed: bool

    def lines(self) -> Iterator[str]:
        on_kernels, fallbacks = self.totals.by_backend.total(), self.totals.fallbacks
        replayed, missed, in_parts = replayed_calls(self.layers), self._reasons(NOT_REPLAYED), self._reasons(IN_PARTS)
        calls, layer_calls = on_kernels + fallbacks.total(), replayed + missed.total()
        left_out = [layer.left_out for layer in self.layers if layer.left_out]  # their calls are not counted
        why_no_replay = left_out[0] if left_out else _main_reason(missed + in_parts, layer_calls)
        why_no_kernel = _main_reason(fallbacks, calls)
        parts = f" ({in_parts.total():,} only in parts)" if in_parts else ""
        parts += f" (not counting {len(left_out)} of {len(self.layers)} layers)" if left_out else ""
        mostly_trains = self.is_training and why_no_replay in (IN_TRAINING, WITH_GRADIENTS)  # replay is not for that

        shares = [f"{_percent(on_kernels, calls)} of the patched calls with kernels"] if calls else []
        if layer_calls and not mostly_trains:
            shares.append(f"{_percent(replayed, layer_calls)} of the layers' calls with replay{parts}")
        yield f"hf_fastnorm sped up {', and '.join(shares)}." if shares else "hf_fastnorm has seen no call yet."

        advice = [BYPASSED + ". Use one or the other."] if self.is_bypassed else []
        for reason in filter(None, (None if mostly_trains else why_no_replay, why_no_kernel)):
            advice += [text for words, text in _ADVICE.items() if words in reason]
        yield from (f"  -> {text}" for text in [*dict.fromkeys(advice)][:MAX_ADVICE])

        yield f"Calls: {on_kernels:,} on kernels, {fallbacks.total():,} on the original code{_obstacle(why_no_kernel)}"
        if not self.layers:
            yield "Replay: off for all layers"
        elif layer_calls or left_out:
            memory = f", holding {self.held_bytes / 2**20:.0f} MiB of GPU memory" if self.held_bytes else ""
            share = f"{replayed:,} of {layer_calls:,} layer calls ran without their Python"
            yield f"Replay: {share}{parts}{memory}{_obstacle(why_no_replay)}"
        else:
            yield "Replay: no layer has been called yet"

    def _reasons(self, prefix: str) -> Counter[str]:
        calls = sum((layer.calls for layer in self.layers), Counter[str]())
        return Counter({label.removeprefix(prefix): n for label, n in calls.items() if label.startswith(prefix)})


def _main_reason(reasons: Counter[str], calls: int) -> str | None:
    """None if most calls were sped up."""
    return reasons.most_common(1)[0][0] if reasons.total() > calls * (1 - SMALL_SHARE) else None


def _obstacle(reason: str | None) -> str:
    return f". Main obstacle: {reason}" if reason else ""


def _percent(part: int, whole: int) -> str:
    """Only none is 0%, and only all is 100%."""
    return f"{max(100 * part // whole, min(part, 1))}%"
