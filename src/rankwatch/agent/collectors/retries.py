"""Tells from the source whether a stack is going round a loop that retries or polls.

Such a loop moves the stack as real work does, and it can go on for ever.
"""

import ast
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankwatch.agent.collectors.source import source_lines, syntax_tree
from rankwatch.base.frames import Frame, is_installed, is_users

SHORT_LOOP_LINES = 5  # A training loop is longer.
_PAUSES = re.compile(r"sleep|back_?off|^_?wait$|pause", re.I)
_TRAINS = re.compile(r"^(backward|step|train_step|training_step|zero_grad)$")
# Network clients loop over addresses, headers and pools. Those loops don't show whether their caller retries.
_CLIENT = re.compile(r"-packages/(urllib3|requests|httpx|httpcore|h11|aiohttp|anyio|botocore|grpc|redis|zmq)/")
_NO_FAILURES = {"StopIteration", "StopAsyncIteration", "KeyboardInterrupt"}
_COUNTERS = {"range", "count", "repeat", "cycle"}
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)


@dataclass(frozen=True)
class Retry:
    loop: Frame  # The loop's first line.
    # True if the loop only pauses between rounds. That is also the shape of paced work, which uses the CPU.
    may_be_work: bool


@dataclass(frozen=True)
class _Loop:
    first: int
    last: int
    retries: bool
    polls: bool
    can_end: bool = True


def retry_of(frames: Sequence[Frame]) -> Retry | None:
    """The innermost loop of a stack, if it retries or polls. A loop of real work inside a retry loop is work."""
    for frame in frames:
        if "/torch/nn/" in frame.file or "/torch/autograd/" in frame.file:
            return None
        if not is_users(frame.file) and (not is_installed(frame.file) or _CLIENT.search(frame.file)):
            continue
        if around := _loops_around(frame):
            loop = max(around, key=lambda loop: loop.first)
            if not (loop.retries or loop.polls):
                return None
            return Retry(Frame(frame.file, loop.first, frame.function), may_be_work=not loop.retries)
    return None


def is_in_short_loop(frame: Frame) -> bool:
    """Whether a line is in a loop that can end, and has too few lines for its stack to be seen moving."""
    return any(loop.can_end and loop.last - loop.first < SHORT_LOOP_LINES for loop in _loops_around(frame))


def _loops_around(frame: Frame) -> list[_Loop]:
    if not source_lines(frame.file):  # A slow read may yet end, so `_loops` must not cache that the file has no loops.
        return []
    return [loop for loop in _loops(frame.file).get(frame.function, ()) if loop.first <= frame.line <= loop.last]


@functools.lru_cache(maxsize=64)
def _loops(file: str) -> dict[str, list[_Loop]]:
    """A file's loops, by the name of the function that they run in."""
    if (tree := syntax_tree(source_lines(file))) is None:
        return {}
    found: dict[str, list[_Loop]] = {}
    for scope in (node for node in ast.walk(tree) if isinstance(node, (ast.Module, *_SCOPES))):
        name = "<module>" if isinstance(scope, ast.Module) else getattr(scope, "name", "<lambda>")
        for node in _inside(scope):
            if isinstance(node, _LOOPS):
                found.setdefault(name, []).append(_describe(node))
            elif isinstance(node, _COMPREHENSIONS):
                found.setdefault(name, []).append(_Loop(node.lineno, node.end_lineno or node.lineno, False, False))
    return found


def _inside(node: ast.AST, stop_at: tuple[type, ...] = _SCOPES) -> Iterator[ast.AST]:
    pending = list(ast.iter_child_nodes(node))
    while pending:
        yield (child := pending.pop())
        if not isinstance(child, stop_at):
            pending += ast.iter_child_nodes(child)


def _describe(loop: ast.For | ast.AsyncFor | ast.While) -> _Loop:
    """Judge from a loop's own statements whether it retries after a failure, polls with a pause, and can end."""
    own = list(_inside(loop, (*_SCOPES, *_LOOPS)))
    calls = [_name(node.func) for node in own if isinstance(node, ast.Call)]
    handlers = [node for node in own if isinstance(node, ast.ExceptHandler)]
    in_handlers = {node for handler in handlers for node in _inside(handler)}
    # A loop over items does each once. One that retries leaves as soon as it has succeeded.
    leaves = any(_leaves(node) and node not in in_handlers for node in own)
    repeats = isinstance(loop, ast.While) or leaves
    if isinstance(loop, ast.While) and not handlers and all(map(_only_checks, loop.body)):
        return _Loop(loop.lineno, loop.end_lineno or loop.lineno, retries=True, polls=True)
    repeats &= not any(map(_TRAINS.match, calls))
    catches = any(map(_goes_on, handlers)) or any(map(_suppresses, own))
    pauses = any(map(_PAUSES.search, calls))
    # Without a pause, only a loop that visibly ends on success is taken to retry.
    retries = repeats and catches and (pauses or leaves or _awaits_result(loop)) and not _takes_items(loop)
    can_end = leaves or not (isinstance(loop, ast.While) and isinstance(loop.test, ast.Constant))
    return _Loop(loop.lineno, loop.end_lineno or loop.lineno, retries, repeats and pauses, can_end)


def _name(node: ast.AST | None) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _leaves(node: ast.AST) -> bool:
    return isinstance(node, ast.Return | ast.Break)


def _goes_on(handler: ast.ExceptHandler) -> bool:
    """Whether a handler catches a failure and lets the loop go round again."""
    return _name(handler.type) not in _NO_FAILURES and not isinstance(
        handler.body[-1], ast.Raise | ast.Return | ast.Break
    )


def _suppresses(node: ast.AST) -> bool:
    """Whether this is a call of `contextlib.suppress` for a failure."""
    if not isinstance(node, ast.Call) or _name(node.func) != "suppress":
        return False
    return not _NO_FAILURES.issuperset(map(_name, node.args))


def _takes_items(loop: ast.For | ast.AsyncFor | ast.While) -> bool:
    """Whether a loop goes through items and leaves only on a condition, as one that stops at a limit does."""
    if isinstance(loop, ast.While) or (isinstance(loop.iter, ast.Call) and _name(loop.iter.func) in _COUNTERS):
        return False
    return not any(map(_leaves, _inside(loop, (*_SCOPES, *_LOOPS, ast.If, ast.ExceptHandler))))


def _awaits_result(loop: ast.AST) -> bool:
    """Whether the loop reads like `while not done` or `while result is None`."""
    test = loop.test if isinstance(loop, ast.While) else None
    return isinstance(test, ast.UnaryOp) or (isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Is))


def _only_checks(statement: ast.stmt) -> bool:
    """Whether a statement does nothing, or only leaves the loop on a condition."""
    if isinstance(statement, ast.If):
        return not statement.orelse and len(statement.body) == 1 and _leaves(statement.body[0])
    return isinstance(statement, ast.Pass | ast.Continue)
