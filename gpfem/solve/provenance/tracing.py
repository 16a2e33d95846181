"""Follow the arguments of a running call backwards, through the source of each calling frame."""

import ast
import inspect
import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from numbers import Number
from pathlib import Path as FilePath
from types import FrameType, FunctionType, MethodType

import numpy as np
import scipy.sparse as sp
import skfem

from .dataflow import (
    CONSTRAINT_FUNCTIONS,
    Path,
    Position,
    Scope,
    get_called_name,
    get_instruction_position,
    get_path,
    get_scope,
    list_reads,
    list_system_arguments,
)

_MAX_FRAMES = 8  # callers that are examined
_MAX_DEPTH = 4  # of containers and of functions that call others
_MAX_ITEMS = 4  # examined at each end of a list, which is where a history has its latest states
_LIBRARY_DIRECTORIES = tuple(
    f"{directory}{os.sep}"
    for directory in (
        FilePath(__file__).parents[2],
        *map(sysconfig.get_path, ("stdlib", "purelib")),
    )
)
# A number that was tuned on earlier results is a parameter like any other, and so is a mesh.
_PARAMETER_TYPES = Number, str, skfem.Mesh, skfem.AbstractBasis

type Site = tuple[str, Position]  # a call, by its file and position


def list_user_frames(frame: FrameType | None) -> list[FrameType]:
    """The first frame outside gpfem from `frame` outwards, and its callers outside libraries."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _MAX_FRAMES:
        if not frame.f_code.co_filename.startswith(_LIBRARY_DIRECTORIES[: None if frames else 1]):
            frames.append(frame)
        elif frames:
            break
        frame = frame.f_back
    return frames


def get_site(frame: FrameType) -> Site:
    """The call that `frame` is executing."""
    return frame.f_code.co_filename, get_instruction_position(frame.f_code, frame.f_lasti)


@dataclass(eq=False)
class Tracer:
    """Searches for earlier results: the values of calls at `sites`, and arrays that `is_result`.

    With `has_data`, it also searches the Dirichlet data.
    """

    frames: list[FrameType]
    sites: set[Site]
    is_result: Callable[[np.ndarray], bool]
    has_data: bool = False
    _visited: set[tuple] = field(default_factory=set)

    def trace_system(self) -> bool:
        """Whether an earlier result may flow into the system that the first frame is solving."""
        if not (found := self._find_call(0)):
            return False
        _, call, statement = found
        return any(
            self._trace_value(0, node, statement)
            for node in list_system_arguments(call, self.has_data)
        )

    def _find_call(self, depth: int) -> tuple[Scope, ast.Call, ast.AST] | None:
        if depth >= len(self.frames):
            return None
        code = self.frames[depth].f_code
        scope = get_scope(code, code.co_filename)
        return _find_call(scope, get_site(self.frames[depth])[1]) if scope else None

    def _trace_value(
        self, depth: int, node: ast.AST, statement: ast.AST, has_calls: bool = True
    ) -> bool:
        operands: list[ast.expr] = []
        match node:
            case ast.BinOp(left, ast.MatMult(), right) | ast.Call(
                ast.Attribute(attr="dot" | "vdot"), [left, right]
            ) if self._is_vector(depth, left) and self._is_vector(depth, right):
                return False  # a number
            case ast.BinOp(left, _, right):
                operands = [left, right]
            case ast.Starred(operand) | ast.UnaryOp(_, operand):
                operands = [operand]
            case ast.Call() if get_called_name(node) in CONSTRAINT_FUNCTIONS:
                operands = list_system_arguments(node, self.has_data)
        if operands:
            return any(self._trace_value(depth, each, statement, has_calls) for each in operands)
        reads, filename = list_reads(node), self.frames[depth].f_code.co_filename
        if has_calls and any((filename, position) in self.sites for position in reads.calls):
            return True
        return any(self._trace_path(depth, path, statement) for path in reads.paths)

    def _is_vector(self, depth: int, node: ast.AST) -> bool:
        match node:
            case ast.Name(name):
                value = _get_variable(self.frames[depth], name)
                return isinstance(value, np.ndarray) and value.ndim == 1
        return False

    def _trace_path(self, depth: int, path: Path, statement: ast.AST) -> bool:
        if (key := (depth, path, statement)) in self._visited or not (
            found := self._find_call(depth)
        ):
            return False
        self._visited.add(key)
        variables = partial(_get_variable, self.frames[depth])
        if _is_parameter(value := _resolve_path(path, variables)):
            return False
        for assignment in found[0].find_assignments(path, statement):
            if assignment is None:
                is_found = self._holds_result(value) or self._trace_into_caller(depth, path)
            elif isinstance(assignment.value, ast.FunctionDef | ast.Lambda):  # binds late
                is_found = self._trace_value(depth, assignment.value, statement)
            else:
                # A helper that solves may return its matrices too: then only the value can tell.
                stored = _resolve_path(assignment.path, variables)
                is_whole = not assignment.is_unpacked and (
                    stored is None
                    or sp.issparse(stored)
                    or isinstance(stored, np.ndarray | list | tuple | dict)
                )
                is_found = (not is_whole and self._holds_result(value)) or self._trace_value(
                    depth, assignment.value, assignment.statement, is_whole
                )
            if is_found:
                return True
        return False

    def _trace_into_caller(self, depth: int, path: Path) -> bool:
        """Follow a parameter to its argument, and an outer variable to the frame that sets it."""
        if not (found := self._find_call(depth + 1)):
            return False
        (_, call, statement), frame, caller = found, self.frames[depth], self.frames[depth + 1]
        parameters = inspect.getargs(frame.f_code)
        if path[0] in (*parameters.args, parameters.varargs):
            for node in _match_arguments(call, parameters, path[0], frame):
                if owner := get_path(node):
                    is_found = self._trace_path(depth + 1, owner + path[1:], statement)
                else:
                    is_found = self._trace_value(depth + 1, node, statement)
                if is_found:
                    return True
            return False
        value = _get_variable(frame, path[0])
        is_shared = value is not None and value is _get_variable(caller, path[0])
        return is_shared and self._trace_path(depth + 1, path, statement)

    def _holds_result(self, value: object, depth: int = 0) -> bool:
        if isinstance(value, np.ndarray):
            return self.is_result(value)
        return depth < _MAX_DEPTH and any(
            self._holds_result(item, depth + 1) for item in _list_contents(value)
        )


def _is_parameter(value: object) -> bool:
    members = value if isinstance(value, tuple) and value else (value,)
    return all(isinstance(member, _PARAMETER_TYPES) for member in members)


def has_source(frame: FrameType) -> bool:
    """Whether the source of the running call is known; `exec` may share the name of another."""
    scope = get_scope(frame.f_code, frame.f_code.co_filename)
    return bool(scope and _find_call(scope, get_site(frame)[1]))


@lru_cache(256)
def _find_call(scope: Scope, position: Position) -> tuple[Scope, ast.Call, ast.AST] | None:
    return (found := scope.find_call(position)) and (scope, *found)


def _match_arguments(
    call: ast.Call, parameters: inspect.Arguments, name: str, frame: FrameType
) -> list[ast.expr]:
    """The expressions of a `call` that may be bound to the parameter with this `name`."""
    if named := [keyword.value for keyword in call.keywords if keyword.arg == name]:
        return named
    arguments = list(call.args)
    if parameters.args[:1] == ["self"]:
        arguments.insert(0, getattr(call.func, "value", call.func))
    if name == parameters.varargs:
        return arguments[frame.f_code.co_argcount :][:2]
    index = parameters.args.index(name)
    starred = [node for node in arguments[: index + 1] if isinstance(node, ast.Starred)]
    return [*starred] or arguments[index : index + 1]


def _get_variable(frame: FrameType, name: str) -> object:
    return frame.f_locals.get(name, frame.f_globals.get(name))


def _resolve_path(path: Path, get_variable: Callable[[str], object]) -> object:
    """The current value, without running any property; None if there is none."""
    value = get_variable(path[0])
    for key in path[1:]:
        if isinstance(value, np.ndarray | skfem.BilinearForm | skfem.LinearForm):
            break  # its methods read it whole
        owner = value
        value = (
            owner.get(key) if isinstance(owner, dict) else inspect.getattr_static(owner, key, None)
        )
        if isinstance(value, FunctionType) and key in vars(type(owner)):
            value = MethodType(value, owner)
    return value


def _list_contents(value: object) -> Iterator[object]:
    """The items of a container, or the outer values that a function of the user's reads."""
    if isinstance(value, list | tuple):
        yield from (*value[:_MAX_ITEMS], *value[_MAX_ITEMS:][-_MAX_ITEMS:])
    elif isinstance(value, partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif isinstance(value, skfem.BilinearForm | skfem.LinearForm):
        yield value.form
    elif isinstance(value, FunctionType | MethodType):
        yield from read_outer_variables(value).values()


def read_outer_variables(function: Callable) -> Mapping[Path, object]:
    """The globals, closure variables, defaults and attributes of self that `function` reads."""
    owner, function = getattr(function, "__self__", None), getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        return {}
    code = function.__code__
    if code.co_filename.startswith(_LIBRARY_DIRECTORIES) or not (
        scope := get_scope(code, code.co_filename)
    ):
        return {}
    variables, paths = {}, set(list_reads(scope.node).paths)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            variables[name] = None
    names = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
    variables |= defaults | (function.__kwdefaults__ or {})
    paths |= {(name,) for name in variables if name not in code.co_freevars}
    if owner is not None and names:
        variables[names[0]] = owner
        paths |= {p for s in scope.statements for p in list_reads(s).paths if p[0] == names[0]}

    def get_variable(name: str) -> object:
        return variables.get(name, function.__globals__.get(name))

    return {path: _resolve_path(path, get_variable) for path in paths}
