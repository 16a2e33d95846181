"""Reaching definitions in Python source: which assignments may have given a variable its value."""

import ast
import inspect
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

# Their results say nothing of the values in a field.
_METADATA = {"shape", "size", "dtype", "ndim", "basis", "mesh"}
_REDUCTIONS = {"len", "int", "float", "max", "min", "norm", "zeros_like", "ones_like", "empty_like"}
# After the matrix and the load they take Dirichlet data, for which loops reuse the last solution.
CONSTRAINT_FUNCTIONS = {"condense", "enforce", "penalize", "mpc"}
_MUTATING_METHODS = {"append", "appendleft", "extend", "insert", "update", "add", "setdiag"}
_CACHE_SIZE = 256  # functions or call sites

type Path = tuple[str, ...]  # a variable and its attributes or string keys: ("self", "u")
type Position = tuple[int, int]  # the line and column at which an expression ends
type Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
type Environment = dict[Path, frozenset[Assignment | None]]  # None is the value on entry

_FUNCTION_NODES = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda


class Assignment(NamedTuple):
    """The `statement` stores its `value`, or an unknown item of it, in `path`."""

    path: Path
    value: ast.AST
    statement: ast.AST
    is_unpacked: bool = False


class Reads(NamedTuple):
    """The variables that an expression reads, and the positions of its calls."""

    paths: frozenset[Path]
    calls: frozenset[Position]


class Scope:
    """A module or function, with the assignments that reach each of its statements."""

    def __init__(self, node: ast.Module | Function) -> None:
        self.node = node
        self._reaching: dict[ast.AST, Environment] = {}
        body = [ast.Expr(node.body)] if isinstance(node, ast.Lambda) else node.body
        final = self._visit_block(body, {})
        if not isinstance(node, ast.Module):  # attributes and outer variables last to the next call
            local = list_local_names(node)
            kept = {p: a | {None} for p, a in final.items() if len(p) > 1 or p[0] not in local}
            self._visit_block(body, kept)

    @property
    def statements(self) -> list[ast.AST]:
        return list(self._reaching)

    def find_assignments(self, path: Path, statement: ast.AST) -> set[Assignment | None]:
        """Those that may have set `path`, its owner or a part of it, before `statement`."""
        environment = self._reaching[statement]
        found = set(environment.get(path[:1], [None]))
        for other, assignments in environment.items():
            if other[: len(path)] == path[: len(other)]:
                found |= assignments - {None}
        return found

    def find_call(self, position: Position) -> tuple[ast.Call, ast.AST] | None:
        """The call that ends at `position`, and its statement."""
        for statement in self._reaching:
            for expression in list_own_expressions(statement):
                for node in ast.walk(expression):
                    if isinstance(node, ast.Call) and _get_position(node) == position:
                        return node, statement
        return None

    def _visit_block(self, body: Sequence[ast.AST], environment: Environment) -> Environment:
        for statement in body:
            environment = self._visit_statement(statement, environment)
        return environment

    def _visit_statement(self, statement: ast.AST, before: Environment) -> Environment:
        inside = dict(before)
        for expression in list_own_expressions(statement):
            for node in ast.walk(expression):
                if isinstance(node, ast.comprehension):
                    _assign_items(inside, node.target, node.iter, statement)
        self._reaching[statement] = _merge_environments(
            self._reaching.get(statement, inside), inside
        )
        after = dict(before)
        match statement:
            case ast.Assign(targets, value):
                for target in targets:
                    _record_assignment(after, target, value, statement)
            case ast.AnnAssign(target, value=ast.expr() as value):
                _record_assignment(after, target, value, statement)
            case ast.AugAssign(target, value=value) | ast.Expr(
                ast.Call(ast.Attribute(attr="copyto"), [target, value])
            ):
                _record_mutation(after, target, value, statement)
            case ast.Expr(ast.Call(ast.Attribute(target, method), [*_, value])) if (
                method in _MUTATING_METHODS
            ):
                _record_mutation(after, target, value, statement)
            case ast.FunctionDef(name):
                after[name,] = frozenset([Assignment((name,), statement, statement)])
            case ast.If(body=body, orelse=orelse):
                return _merge_environments(
                    self._visit_block(body, after), self._visit_block(orelse, after)
                )
            case ast.For(body=body, orelse=orelse) | ast.While(body=body, orelse=orelse):
                for _ in range(2):  # the second pass sees what the first one stored
                    entry = dict(after)
                    if isinstance(statement, ast.For):
                        _assign_items(entry, statement.target, statement.iter, statement)
                    after = _merge_environments(after, self._visit_block(body, entry))
                return self._visit_block(orelse, after)
            case ast.With(body=body):
                return self._visit_block(body, after)
            case ast.Try(body, handlers, orelse, finalbody):
                after = self._visit_block([*body, *orelse], after)
                for handler in handlers:
                    after = _merge_environments(
                        after, self._visit_block(handler.body, _merge_environments(before, after))
                    )
                return self._visit_block(finalbody, after)
            case ast.Match(cases=cases):
                for case in cases:
                    after = _merge_environments(after, self._visit_block(case.body, before))
        return after


@lru_cache(_CACHE_SIZE)
def get_scope(code: CodeType, filename: str) -> Scope | None:
    """The scope that `code` was compiled from; None without its source.

    The `filename` is part of the cache's key, since code objects compare without it.
    """
    # Only for a function does inspect also find the source of interactive input.
    cells = tuple(CellType() for _ in code.co_freevars)
    function = FunctionType(code, {"__name__": "__main__"}, closure=cells)
    try:
        tree = _parse_source("".join(inspect.findsource(function)[0]))
    except OSError, SyntaxError:
        return None
    if code.co_name == "<module>":
        return Scope(tree)
    parameters = set(code.co_varnames[: code.co_argcount])
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTION_NODES):
            line = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
            is_same = (getattr(node, "name", "<lambda>"), line) == (
                code.co_name,
                code.co_firstlineno,
            )
            if is_same and parameters == {a.arg for a in node.args.posonlyargs + node.args.args}:
                return Scope(node)
    return None


@lru_cache(_CACHE_SIZE)
def get_instruction_position(code: CodeType, offset: int) -> Position:
    """Where the expression of the instruction at this byte `offset` ends."""
    _, line, _, column = next(islice(code.co_positions(), offset // 2, None))
    return line or 0, column or 0


@lru_cache(16 * _CACHE_SIZE)
def list_reads(node: ast.AST) -> Reads:
    """What the value of an expression depends on; for a function, its outer variables."""
    if path := get_path(node):
        is_read = isinstance(getattr(node, "ctx", None), ast.Load) and not _METADATA & {*path[1:]}
        return Reads(frozenset([path] * is_read), frozenset())
    children, calls = list(ast.iter_child_nodes(node)), set()
    if isinstance(node, ast.Call):
        name = get_called_name(node)
        calls.add(_get_position(node))
        if name in _REDUCTIONS:
            children = []
        elif name in CONSTRAINT_FUNCTIONS:
            children = [*list_system_arguments(node)]
    reads = [list_reads(child) for child in children]
    paths = frozenset().union(*(each.paths for each in reads))
    if isinstance(node, _FUNCTION_NODES):
        local = list_local_names(node)
        defaults = (list_reads(d).paths for d in node.args.defaults + node.args.kw_defaults if d)
        paths = frozenset(path for path in paths if path[0] not in local).union(*defaults)
        return Reads(paths, frozenset())
    return Reads(paths, frozenset(calls.union(*(each.calls for each in reads))))


def get_called_name(call: ast.Call) -> str | None:
    """The name of the function or method, without its owner."""
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def list_system_arguments(call: ast.Call, has_data: bool = False) -> list[ast.expr]:
    """Those for the matrix and load, or their function; with `has_data`, for Dirichlet data too."""
    names = ("A", "b", "x")[: 2 + has_data]
    return call.args[: len(names)] + [k.value for k in call.keywords if k.arg in names]


def list_local_names(function: Function) -> set[str]:
    """The parameters and variables of a function, with those of the functions inside it."""
    nodes = list(ast.walk(function))
    stored = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    outer = {name for n in nodes if isinstance(n, ast.Global | ast.Nonlocal) for name in n.names}
    return (stored | {n.arg for n in nodes if isinstance(n, ast.arg)}) - outer


def list_own_expressions(statement: ast.AST) -> Iterator[ast.AST]:
    """The expressions of a statement, without those of its nested blocks."""
    children = ast.iter_child_nodes(statement)
    return (child for child in children if isinstance(child, ast.expr | ast.withitem))


def get_path(node: ast.AST) -> Path:
    """The variable or attribute that `node` names; empty for any other expression."""
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str(key))):
            return (path := get_path(owner)) and (*path, key)
    return ()


@lru_cache(16)
def _parse_source(source: str) -> ast.Module:
    return ast.parse(source)


def _get_position(node: ast.expr) -> Position:
    return node.end_lineno or 0, node.end_col_offset or 0


def _merge_environments(first: Environment, second: Environment) -> Environment:
    entry = frozenset([None])
    return {path: first.get(path, entry) | second.get(path, entry) for path in first | second}


def _record_assignment(
    environment: Environment,
    target: ast.AST,
    value: ast.AST,
    statement: ast.AST,
    is_unpacked: bool = False,
) -> None:
    if isinstance(target, ast.Tuple | ast.List):
        if isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
            for item, item_value in zip(target.elts, value.elts, strict=True):
                _record_assignment(environment, item, item_value, statement)
        else:
            for item in target.elts:
                _record_assignment(environment, item, value, statement, is_unpacked=True)
    elif isinstance(target, ast.Starred):
        _record_assignment(environment, target.value, value, statement, is_unpacked)
    elif path := get_path(target):
        for part in [other for other in environment if other[: len(path)] == path]:
            del environment[part]
        environment[path] = frozenset([Assignment(path, value, statement, is_unpacked)])
    else:
        _record_mutation(environment, target, value, statement)


def _assign_items(
    environment: Environment, target: ast.AST, items: ast.AST, statement: ast.AST
) -> None:
    """Assign a loop's variables."""
    match items, target:
        case ast.Call(ast.Name("zip"), sequences), ast.Tuple(names) if len(sequences) == len(names):
            for name, sequence in zip(names, sequences, strict=True):
                _assign_items(environment, name, sequence, statement)
        case _:
            _record_assignment(environment, target, items, statement)


def _record_mutation(
    environment: Environment, target: ast.AST, value: ast.AST, statement: ast.AST
) -> None:
    """Store `value` in a part of `target`, which keeps its earlier assignments."""
    while not (path := get_path(target)) and isinstance(target, ast.Subscript | ast.Attribute):
        target = target.value
    if path:
        earlier = environment.get(path, frozenset([None]))
        environment[path] = earlier | {Assignment(path, value, statement)}
