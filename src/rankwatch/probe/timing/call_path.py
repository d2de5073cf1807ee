"""The functions on the stack when the model is called, and what each of their statements does for that call."""

import ast
import contextlib
import linecache
import re
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from traceback import walk_stack
from types import CodeType, FrameType

from rankwatch.base.frames import Lines
from rankwatch.probe.timing.dataflow import CallSite, Needs, find_flow, with_block

_ESCAPE = re.compile(r"""\\(?:[\\'"]|N\{[\w -]+\}|(?!\n))""")
Place = tuple[CodeType, int]  # A function and a line in it.


class Role(Enum):
    NONE = auto()  # Gives the forward pass nothing.
    FETCH = auto()  # Makes an input of the forward pass.
    COMPUTE = auto()  # Makes an input by running a model, as a frozen encoder or a rollout does.
    CALL = auto()  # Calls the model, or the next function on the way to it.


@dataclass(slots=True, eq=False)
class Statement:
    role: Role
    fetches: bool = False  # Whether its time is `data`. For a `CALL`, that is the time to evaluate its arguments.
    calls_model: bool = False
    is_recurrent: bool = False  # Whether the call takes its own earlier result, as a recurrent cell does.


UNRELATED = Statement(Role.NONE)


@dataclass(slots=True)
class Caller:
    """One function on the path. Its source is read only when it next runs, so most outer ones never are."""

    code: CodeType
    site: CallSite
    callee: "Caller | None"
    statements: dict[int, Statement] | None = None  # By line.
    needs: Needs | None = None  # None if its source can't be read.
    line: int = 0  # Where it was last seen.
    instruction: int = 0


class CallPath:
    def __init__(self, frame: FrameType, computing: set[Place]) -> None:
        """`frame` is the one that calls the model. `computing` holds the lines that were seen to run other models."""
        self._computing = computing
        self.callers: dict[CodeType, Caller] = {}
        self.has_changed = False  # Whether `data_lines` would give something new.
        self._sources: list[tuple[Lines, Statement]] = []
        callee = None
        for outer, line in walk_stack(frame):
            code = outer.f_code
            positions = islice(code.co_positions(), outer.f_lasti // 2, None)  # type: ignore[attr-defined,unused-ignore]
            _, end_line, _, end_column = next(positions)
            callee = Caller(code, CallSite(line, (end_line, end_column)), callee)
            self.callers.setdefault(code, callee)

    def locate(self, frame: FrameType) -> None:
        """Note where the functions on this stack are, so that their current statements aren't begun again."""
        for outer, line in walk_stack(frame):
            if caller := self.callers.get(outer.f_code):
                caller.line, caller.instruction = line, outer.f_lasti

    def read(self, caller: Caller) -> dict[int, Statement]:
        """Find the roles of a function's statements. That depends on what its callee needs, so that is read first."""
        if caller.statements is not None:
            return caller.statements
        code, callee = caller.code, caller.callee
        if callee is not None:
            self.read(callee)
        tree = _parse(code.co_filename)
        flow = find_flow(tree, caller.site, callee.needs if callee else None) if tree else None
        if flow is None:
            caller.statements = {caller.site.line: Statement(Role.CALL, calls_model=callee is None)}
            return caller.statements
        # A comprehension or a lambda has the statements of the function around it, but not its parameters.
        caller.needs = Needs(flow.needs.names, None) if code.co_name.startswith("<") else flow.needs
        in_model = code.co_name == "forward"  # The script called a model's `forward` directly.
        statements: dict[int, Statement] = {}
        caller.statements = statements
        for lines in () if in_model else flow.sources:
            computes = self._computes(code, lines)
            statement = Statement(Role.COMPUTE) if computes else Statement(Role.FETCH, True)
            statements |= dict.fromkeys(lines, statement)
            self._sources.append(((code.co_filename, lines[0], lines[-1]), statement))
        self.has_changed = True
        for lines in flow.calls:
            fetches = flow.fetches_inline and not in_model and not self._computes(code, lines)
            statements |= dict.fromkeys(lines, Statement(Role.CALL, fetches, callee is None, flow.is_recurrent))
        return statements

    def data_lines(self) -> list[Lines]:
        self.has_changed = False
        return [lines for lines, statement in self._sources if statement.fetches]

    def _computes(self, code: CodeType, lines: range) -> bool:
        return any((code, line) in self._computing for line in lines)


def section_lines(frame: FrameType) -> Lines | None:
    """The lines in the section that this frame is entering: a `with` block, or a function that it decorates."""
    file = frame.f_code.co_filename
    if frame.f_globals is vars(contextlib):
        code = getattr(frame.f_locals.get("func"), "__code__", None)
        return code and (code.co_filename, code.co_firstlineno, max(line or 0 for *_, line in code.co_lines()))
    tree = _parse(file)
    lines = with_block(tree, frame.f_lineno) if tree else None
    return (file, lines[0], lines[-1]) if lines else None


def _parse(file: str) -> ast.Module | None:
    """The file's syntax tree, or None if it has no source. A notebook's cells are in `linecache`."""
    # Parsing warns of each invalid escape in a string. So escapes are replaced, keeping every line and column.
    source = _ESCAPE.sub(lambda found: "_" * len(found[0]), "".join(linecache.getlines(file)))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, SystemError):  # The last if another thread parses meanwhile.
        return None
