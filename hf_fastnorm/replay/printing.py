"""Prints parts of a script as Python functions without branches, which is the fastest way to run them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

from .script import Method, Segment, Stretch, Variable, used_by, variables_in


class _Printer:
    def __init__(self, name_of: Callable[[Variable], str]) -> None:
        self._name_of = name_of
        self._constants: dict[str, Any] = {"MethodType": MethodType}

    def text(self, part: Any) -> str:
        kind = type(part)
        if kind is Variable:
            return self._name_of(part)
        if kind is Method:
            return f"MethodType({self.text(part.function)}, {self.text(part.owner)})"
        if kind is dict:
            return "{" + "".join(f"{self.text(key)}: {self.text(each)}, " for key, each in part.items()) + "}"
        if kind in (tuple, list):
            return ("({})" if kind is tuple else "[{}]").format("".join(f"{self.text(each)}, " for each in part))
        self._constants[name := f"constant{len(self._constants)}"] = part
        return name

    def function(self, parameters: str, lines: list[str]) -> Any:
        source = "\n    ".join([f"def replayed({parameters}):", *lines])
        exec(compile(source, "<hf_fastnorm replay>", "exec"), self._constants)
        return self._constants.pop("replayed")


def segment_function(stretch: Stretch) -> Segment:
    printer = _Printer(lambda variable: variable.name)
    needed, lines = {*stretch.inputs, *stretch.outputs}, [f"return {printer.text(stretch.outputs)}"]
    for step in reversed(stretch.segment):
        # Freed after their last use, so that the next result gets memory that is still in the cache.
        if last_uses := {*used_by(step), *variables_in(step.results)} - needed:
            lines.append(f"del {', '.join(sorted(each.name for each in last_uses))}")
        needed.update(last_uses)
        arguments = [*map(printer.text, step.args), *[f"**{printer.text(step.kwargs)}"] * bool(step.kwargs)]
        lines.append(f"{_targets(step.results)} = {printer.text(step.function)}({', '.join(arguments)})")
    segment: Segment = printer.function(", ".join(each.name for each in stretch.inputs), lines[::-1])
    return segment


def builder(part: Any, places: Mapping[Variable, int]) -> Callable[[list[Any]], Any]:
    """Makes the part from a list that has the variables' values at their places."""
    printer = _Printer(lambda variable: f"values[{places[variable]}]")
    build: Callable[[list[Any]], Any] = printer.function("values", [f"return {printer.text(part)}"])
    return build


def _targets(results: Any) -> str:
    if type(results) in (tuple, list):
        return "({})".format("".join(f"{_targets(each)}, " for each in results))
    return results.name if type(results) is Variable else "_"
