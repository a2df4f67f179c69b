"""A script made ready to run: for each stretch its guard, its segment and its gap."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ..runtime.operands import matcher
from .printing import Play, play_maker, segment_function
from .resuming import Done, Unfinished
from .script import Script, Segment

Kind = tuple[type, ...]  # of a layer: the classes of its modules
Matches = Callable[..., bool]  # whether a stretch's checked tensors are as expected


def kind_of(layer: nn.Module) -> Kind:
    return tuple(map(type, layer.modules()))


class Player:
    def __init__(self, script: Script, kind: Kind) -> None:
        self.script, self.kind, self._make_play = script, kind, play_maker(script)
        self.segments: list[Segment] = [segment_function(each) for each in script.stretches]
        self._matchers: list[Matches] = [lambda: True] * len(script.stretches)
        self.computing_steps = sum(step.computes for each in script.stretches for step in each.segment)

    def bind(self, segments: Sequence[Segment]) -> Play:
        """For one layer."""
        guards = (each.guard.remembering(each.fleeting) for each in self.script.stretches)
        return self._make_play(*_in_turn(guards, self._matchers, segments))

    def rehearse(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], results: Sequence[Any]
    ) -> tuple[list[Done], Any] | None:
        """Plays with the gaps' results given, and learns the tensors to expect. None if a guard does not hold."""
        done: list[Done] = []

        def answer(callee: Any, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
            done.append(Done(callee, given, named, results[len(done)]))
            return done[-1].result

        guards = [each.guard.operands for each in self.script.stretches]
        learners = (partial(self._learn, index) for index in range(len(guards)))
        play = play_maker(self.script, calls_gaps=False)(*_in_turn(guards, learners, self.segments), answer)
        result = play(args, kwargs)
        return None if type(result) is Unfinished else (done, result)

    def covers(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """As far as can be told before the first gap."""
        first = self.script.stretches[0]
        fetched = first.guard.operands(type(args[0]).forward, args, kwargs)
        return fetched is not None and self._matchers[0](
            *(fetched[first.fetched.index(each)] for each in first.checked)
        )

    def _learn(self, index: int, *tensors: Tensor) -> bool:
        self._matchers[index] = _matcher(tensors)
        return True


def _in_turn(*parts: Iterable[Any]) -> Iterable[Any]:
    return chain.from_iterable(zip(*parts, strict=True))


def _matcher(tensors: Sequence[Tensor]) -> Matches:
    if len({*map(id, tensors)}) == len(tensors):
        return matcher(tensors)
    # The fast one takes no tensor twice.
    places = [next(at for at, other in enumerate(tensors) if other is each) for each in tensors]
    firsts = sorted({*places})
    matches = matcher([tensors[at] for at in firsts])
    return lambda *now: (
        all(now[at] is each for at, each in zip(places, now, strict=True)) and matches(*(now[at] for at in firsts))
    )
