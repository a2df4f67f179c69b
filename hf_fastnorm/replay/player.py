"""Plays a script: for each stretch its guard, its segment and its gap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..runtime.operands import matcher
from .library import within
from .observation import contents, is_unchanged
from .printing import builder, segment_function
from .resuming import Done
from .script import Script, Segment, Variable

Pick = Callable[[list[Any]], Sequence[Any]]


Kind = tuple[type, ...]  # of a layer: the classes of its modules


def kind_of(layer: nn.Module) -> Kind:
    return tuple(map(type, layer.modules()))


class Unfinished(NamedTuple):
    """What playing gives if the script does not cover the call."""

    done: list[tuple[Any, ...]]  # as `Done`: the gaps that have run
    is_outdated: bool = True  # and not merely cut short by an error


class _Cue(NamedTuple):
    """A stretch, with its variables as places in one list that grows as the call goes on."""

    roots: Pick | None
    guard: Callable[..., Any]
    checked: Pick
    inputs: Pick | None  # None without a segment
    gap: Callable[[list[Any]], tuple[Any, ...]] | None
    hands_containers: bool  # the gap gets a list or a dict, which it might change
    made: Sequence[bool]  # as in `Done`


Part = tuple[_Cue, Callable[..., bool], Segment]  # with what tells whether the checked tensors are as expected


class Player:
    def __init__(self, script: Script, kind: Kind) -> None:
        self.script, self.kind, self._cues = script, kind, []
        places: dict[Variable, int] = {}
        for index, stretch in enumerate(script.stretches):
            for each in (*[stretch.start] * (index > 0), *stretch.fetched, *stretch.outputs):
                places[each] = len(places)
            gap = stretch.gap
            self._cues.append(
                _Cue(
                    _pick(stretch.roots, places) if index else None,
                    stretch.guard.operands,
                    _pick(stretch.checked, places),
                    _pick(stretch.inputs, places) if stretch.segment else None,
                    gap and builder(gap[:4], places),
                    gap is not None and bool(contents(gap.args, gap.kwargs)),
                    [_is_made(each) for each in (*gap.args, *gap.kwargs.values())] if gap else (),
                )
            )
        self._result = builder(script.result, places)
        self.segments: list[Segment] = [segment_function(each) for each in script.stretches]
        self._matchers: list[Callable[..., bool]] = []
        self.computing_steps = sum(step.computes for each in script.stretches for step in each.segment)

    def parts(self, segments: Sequence[Segment]) -> list[Part]:
        """For one layer."""
        guards = (each.guard.remembering(each.fleeting) for each in self.script.stretches)
        return [
            (cue._replace(guard=guard), matches, segment)
            for cue, guard, matches, segment in zip(self._cues, guards, self._matchers, segments, strict=True)
        ]

    def play(self, parts: Sequence[Part], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`args` starts with the layer. Gives the layer's result, or `Unfinished`."""
        values: list[Any] = []
        done: list[tuple[Any, ...]] = []
        for (roots, guard, checked, inputs, gap, hands_containers, made), matches, segment in parts:
            fetched = guard(None, roots(values), _NONE) if roots else guard(type(args[0]).forward, args, kwargs)
            if fetched is None:
                return Unfinished(done)
            values += fetched
            if not matches(*checked(values)):
                return Unfinished(done)
            if inputs:
                try:
                    values += segment(*inputs(values))
                except Exception:  # the layer's own code will meet it too, and raise it from the right line
                    return Unfinished(done, is_outdated=False)
            if gap:
                callee, given, named, context = gap(values)
                before = contents(given, named) if hands_containers else None
                try:
                    result = within(context, callee, *given, **named) if context else callee(*given, **named)
                except BaseException as error:  # the code around the gap may handle it
                    return Unfinished([*done, (callee, given, named, None, made, [error])], is_outdated=False)
                done.append((callee, given, named, result, made))
                if before and not is_unchanged(before):
                    return Unfinished(done)
                values.append(result)
        return self._result(values)

    def rehearse(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> tuple[list[Done], Any] | None:
        """Plays with the gaps' results given, and learns the tensors to expect. None if a guard does not hold."""
        values: list[Any] = []
        done: list[Done] = []
        for cue, segment in zip(self._cues, self.segments, strict=True):
            given = (None, cue.roots(values), _NONE) if cue.roots else (type(args[0]).forward, args, kwargs)
            if (fetched := cue.guard(*given)) is None:
                return None
            values += fetched
            self._matchers.append(_matcher(cue.checked(values)))
            values += segment(*cue.inputs(values)) if cue.inputs else ()
            if cue.gap:
                callee, positional, named, _ = cue.gap(values)
                done.append(Done(callee, positional, named, results[len(done)]))
                values.append(done[-1].result)
        return done, self._result(values)

    def covers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """As far as can be told before the first gap."""
        fetched = self._cues[0].guard(type(args[0]).forward, args, kwargs)
        return fetched is not None and self._matchers[0](*self._cues[0].checked(list(fetched)))


def _is_made(part: Any) -> bool:
    return type(part) in (list, dict) or (type(part) is Variable and part.slot is None)


def _pick(variables: Sequence[Variable], places: dict[Variable, int]) -> Pick:
    if len(variables) > 1:
        return itemgetter(*(places[each] for each in variables))
    return builder(tuple(variables), places)


def _matcher(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    if not tensors:
        return lambda: True
    if len({*map(id, tensors)}) == len(tensors):
        return matcher(tensors)
    # The fast one takes no tensor twice.
    places = [next(at for at, other in enumerate(tensors) if other is each) for each in tensors]
    firsts = sorted({*places})
    matches = matcher([tensors[at] for at in firsts])
    return lambda *now: (
        all(now[at] is each for at, each in zip(places, now, strict=True)) and matches(*(now[at] for at in firsts))
    )


_NONE: dict[str, Any] = {}
