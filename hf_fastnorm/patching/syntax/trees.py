"""Copies of syntax trees. `copy.deepcopy` would take a third of `patch_model`'s time."""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, TypeVar

Tree = TypeVar("Tree")


def copied(tree: Tree, replacements: Mapping[int, ast.AST] = {}) -> Tree:
    """A node or a list of them. `replacements` go by the `id` of the node that they replace."""
    made: Any = tree
    if isinstance(tree, list | tuple):
        made = [copied(each, replacements) for each in tree]
    elif id(tree) in replacements:
        made = replacements[id(tree)]
    elif isinstance(tree, ast.AST) and (tree._fields or tree._attributes):
        made = ast.AST.__new__(type(tree))
        vars(made).update(vars(tree))
        if not isinstance(tree, ast.Constant):
            vars(made).update({name: copied(each, replacements) for name, each in ast.iter_fields(tree)})
    return made
