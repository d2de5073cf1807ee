"""Reads a function's source to find the statements that make the arguments of one call in it.

It works backwards from the call, as a compiler's liveness analysis does. A statement is a source if it writes a name
that the call or a later source reads. Nothing is run, and no variable's value is looked at.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

Names = frozenset[str]  # Dotted paths, such as `batch` and `self.batch`.
Function = ast.FunctionDef | ast.AsyncFunctionDef

_NONE: Names = frozenset()
# Methods that put their argument into their object. So does any of torch's in-place methods, such as `copy_`.
_MUTATORS = {"add", "append", "appendleft", "extend", "insert", "push", "put", "update"}
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(frozen=True)
class CallSite:
    """Where a frame is calling from. Columns are unknown under `python -X no_debug_ranges`."""

    line: int
    end: tuple[int | None, int | None] = (None, None)  # The line and column at which the call ends.


@dataclass(frozen=True)
class Needs:
    """What a function must be given, to make the arguments of the call in it."""

    names: Names  # Its parameters, and any globals and attributes that it reads.
    function: Function | None


@dataclass(frozen=True)
class Flow:
    calls: list[range]  # The lines of the statement that holds the call, and of any that hold the very same call.
    fetches_inline: bool  # Whether the call's arguments are calls too, as in `model(next(batches))`.
    is_recurrent: bool  # Whether its result feeds its arguments in the next iteration.
    sources: list[range]  # The lines of each statement that makes its arguments.
    needs: Needs


def find_flow(tree: ast.Module, site: CallSite, callee: Needs | None) -> Flow | None:
    """Trace the call at `site`. With `callee`, only the arguments that it needs are traced, and otherwise all."""
    found = _locate(tree, site.line, None)
    if found is None:
        return None
    function, statement = found
    parts = _own_parts(statement)
    calls = (node for node in _walk(parts) if isinstance(node, ast.Call))
    targets = {statement}
    if call := next((node for node in calls if (node.end_lineno, node.end_col_offset) == site.end), None):
        parts = _arguments(call, callee)
        targets.update(_statements_with(function or tree, ast.dump(call)))
    needed = _reads(parts) | (_shared_names(callee) if callee else _NONE)
    tracer = _Tracer(targets, needed)
    names = tracer.block((function or tree).body, _NONE)
    inline = call is not None and any(isinstance(node, ast.Call) for node in _walk(parts))
    sources = [_lines(source) for source in tracer.sources]
    return Flow(list(map(_lines, targets)), inline, tracer.is_recurrent, sources, Needs(names, function))


def with_block(tree: ast.Module, line: int) -> range | None:
    """The lines of the `with` statement whose header is on this line, with its body."""
    _, statement = _locate(tree, line, None) or (None, None)
    return range(statement.lineno, (statement.end_lineno or line) + 1) if isinstance(statement, ast.With) else None


class _Tracer:
    """Each method takes the names that are needed after a piece of code, and returns those needed before it."""

    def __init__(self, targets: set[ast.stmt], arguments: Names) -> None:
        self._targets, self._arguments = targets, arguments
        self.sources: set[ast.stmt] = set()
        self.is_recurrent = False

    def block(self, body: Sequence[ast.stmt], needed: Names) -> Names:
        for statement in reversed(body):
            needed = self._statement(statement, needed)
        return needed

    def _statement(self, statement: ast.stmt, needed: Names) -> Names:
        if isinstance(statement, _DEFINITIONS):
            return needed
        if isinstance(statement, ast.For | ast.AsyncFor | ast.While):
            needed = self.block(statement.orelse, needed)
            # A later statement in the body may feed the next iteration, as when a batch is fetched ahead.
            while not (before := self._own(statement, self.block(statement.body, needed))) <= needed:
                needed |= before
            return needed
        if blocks := _blocks(statement):
            skipped = needed if isinstance(statement, ast.If) and not statement.orelse else _NONE
            needed = skipped.union(*(self.block(block, needed) for block in blocks))
        return self._own(statement, needed)

    def _own(self, statement: ast.stmt, needed: Names) -> Names:
        """A simple statement, or the header of a compound one."""
        replaced, changed = _writes(statement)
        kept = frozenset(name for name in needed if not _is_in(name, replaced))
        if statement in self._targets:
            self.is_recurrent |= kept != needed
            return kept | self._arguments
        if not any(_is_in(name, replaced | changed) for name in needed):
            return needed
        self.sources.add(statement)
        return kept | _reads(_own_parts(statement))


def _locate(parent: ast.AST, line: int, function: Function | None) -> tuple[Function | None, ast.stmt] | None:
    """The innermost statement on a line, with the function that it is in."""
    for statement in (each for block in _blocks(parent) for each in block):
        if statement.lineno <= line <= (statement.end_lineno or statement.lineno):
            inner = statement if isinstance(statement, Function) else function
            return _locate(statement, line, inner) or (function, statement)
    return None


def _statements_with(parent: ast.AST, call: str) -> Iterator[ast.stmt]:
    """The statements that hold a call with this `ast.dump`, such as one under `no_sync` and one outside it."""
    for statement in (each for block in _blocks(parent) for each in block if not isinstance(each, _DEFINITIONS)):
        if any(isinstance(node, ast.Call) and ast.dump(node) == call for node in _walk(_own_parts(statement))):
            yield statement
        yield from _statements_with(statement, call)


def _blocks(node: ast.AST) -> list[list[ast.stmt]]:
    own = [getattr(node, name, None) for name in ("body", "orelse", "finalbody")]
    clauses = [clause.body for name in ("handlers", "cases") for clause in getattr(node, name, ())]
    return [block for block in (*own, *clauses) if block]


def _own_parts(statement: ast.stmt) -> list[ast.AST]:
    return [node for node in ast.iter_child_nodes(statement) if isinstance(node, ast.expr | ast.withitem)]


def _lines(statement: ast.stmt) -> range:
    blocks = _blocks(statement)
    end = blocks[0][0].lineno - 1 if blocks else statement.end_lineno or 0
    return range(statement.lineno, max(end, statement.lineno) + 1)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (inner for node in nodes for inner in ast.walk(node))


def _path(node: ast.AST) -> str | None:
    """The dotted path of a name or attribute. An item stands for its container."""
    if isinstance(node, ast.Attribute):
        return f"{owner}.{node.attr}" if (owner := _path(node.value)) else None
    if isinstance(node, ast.Subscript):
        return _path(node.value)
    return node.id if isinstance(node, ast.Name) else None


def _is_in(name: str, owners: Names) -> bool:
    return any(name == owner or name.startswith(f"{owner}.") for owner in owners)


def _reads(nodes: Iterable[ast.AST]) -> Names:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name | ast.Attribute) and (path := _path(node)):
            if isinstance(node.ctx, ast.Load):
                names.add(path)
        else:
            names |= _reads(ast.iter_child_nodes(node))
    return frozenset(names)


def _writes(statement: ast.stmt) -> tuple[Names, Names]:
    """The names that a statement binds anew, and those whose object it changes."""
    replaced: set[str] = set()
    changed: set[str] = set()
    nodes = list(_walk(_own_parts(statement)))
    private = set(_walk(node.target for node in nodes if isinstance(node, ast.comprehension)))
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store) and node not in private and (path := _path(node)):
            in_place = isinstance(node, ast.Subscript) or isinstance(statement, ast.AugAssign)
            (changed if in_place else replaced).add(path)
    call = statement.value if isinstance(statement, ast.Expr) else None
    if isinstance(call, ast.Call) and isinstance(method := call.func, ast.Attribute):
        mutates = method.attr in _MUTATORS or method.attr.endswith("_")
        if mutates and (path := _path(method.value)) and path != "self":
            changed.add(path)
    return frozenset(replaced), frozenset(changed)


def _parameters(function: Function) -> list[str]:
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def _arguments(call: ast.Call, callee: Needs | None) -> list[ast.AST]:
    """The arguments that the callee needs. All of them, where they can't be matched with its parameters."""
    everything: list[ast.AST] = [*call.args, *call.keywords]
    if callee is None or callee.function is None:
        return everything
    signature = callee.function.args
    wanted = {name.partition(".")[0] for name in callee.names}.intersection(_parameters(callee.function))
    positional = [node.arg for node in (*signature.posonlyargs, *signature.args)]
    if positional[:1] in (["self"], ["cls"]):
        wanted.discard(positional.pop(0))
    if not wanted:
        return []
    unpacks = any(isinstance(node, ast.Starred) for node in call.args) or not all(k.arg for k in call.keywords)
    is_partial = len(everything) < len(positional) - len(signature.defaults)
    if unpacks or is_partial or signature.vararg or signature.kwarg or len(call.args) > len(positional):
        return everything
    by_position = [node for name, node in zip(positional, call.args, strict=False) if name in wanted]
    return [*by_position, *(keyword for keyword in call.keywords if keyword.arg in wanted)]


def _shared_names(callee: Needs) -> Names:
    """What the callee reads that its caller can set by the same name: globals, and attributes of `self`."""
    own = frozenset(_parameters(callee.function)) - {"self"} if callee.function else _NONE
    return frozenset(name for name in callee.names if not _is_in(name, own))
