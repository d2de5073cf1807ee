"""Reads the source of a training loop, to tell the statements that training needs from those that it doesn't."""

import ast
import linecache
from collections.abc import Iterator
from functools import lru_cache

from rankwatch.agent.collectors.source import syntax_tree

_LOOPS = (ast.For, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")


@lru_cache(maxsize=64)  # A function's lines are the same in most windows of samples.
def unneeded_lines(file: str, training_lines: frozenset[int]) -> tuple[frozenset[int], frozenset[int]]:
    """Sort the lines of one function, of which `training_lines` are known to call the model or autograd.

    Returns the lines whose results never reach those calls, and the lines outside the loop that holds them. Both are
    empty if the source can't be read.
    """
    if (tree := syntax_tree(linecache.getlines(file))) is None:
        return frozenset(), frozenset()
    scopes = [node for node in ast.walk(tree) if isinstance(node, _SCOPES) and training_lines <= _span(node)]
    statements = list(_statements(min(scopes, key=lambda node: len(_span(node)), default=tree)))
    needed = [each for each in statements if isinstance(each, ast.Return) or training_lines & _own_lines(each)]
    if not needed:
        return frozenset(), frozenset()
    names: set[str] = set()
    others = statements
    while needed:
        names |= {name.id for each in needed for name in _own_nodes(each) if isinstance(name, ast.Name)}
        others = [each for each in others if each not in needed]
        needed = [each for each in others if _changed_names(each) & names]
    loops = [_span(each) for each in statements if isinstance(each, _LOOPS) and training_lines & _span(each)]
    outside = {line for each in statements for line in _own_lines(each)}.difference(*loops) if loops else set()
    return frozenset(line for each in others for line in _own_lines(each)) - outside, frozenset(outside)


def _statements(parent: ast.AST) -> Iterator[ast.stmt]:
    """A function's statements at any depth, without those of functions and classes that it defines."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, (ast.expr, *_SCOPES)):
            if isinstance(node, ast.stmt):
                yield node
            yield from _statements(node)


def _own_nodes(statement: ast.stmt) -> Iterator[ast.AST]:
    """A statement's nodes, without the blocks under it."""
    for name, value in ast.iter_fields(statement):
        for node in value if isinstance(value, list) else [value]:
            if name not in _BLOCKS and isinstance(node, ast.AST):
                yield from ast.walk(node)


def _own_lines(statement: ast.stmt) -> set[int]:
    last = max((getattr(node, "end_lineno", 0) for node in _own_nodes(statement)), default=0)
    return set(range(statement.lineno, max(last, statement.lineno) + 1))


def _span(node: ast.stmt) -> set[int]:
    return set(range(node.lineno, (node.end_lineno or node.lineno) + 1))


def _changed_names(statement: ast.stmt) -> set[str]:
    """The variables that a statement assigns, assigns into, or calls a method of, as in `losses.append(loss)`."""
    targets = [node for node in _own_nodes(statement) if isinstance(getattr(node, "ctx", None), ast.Store)]
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        targets.append(statement.value.func)
    names = set()
    for target in targets:
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            names.add(target.id)
    return names
