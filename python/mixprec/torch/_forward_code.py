"""What a module's forward method does, as far as fusion needs to know. Nothing here runs the model's own operators.

Whatever is not understood gives no finding, so that the module is left to compute as it is written.
"""

import ast
import dis
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

Forward = Callable[..., Any]


class GatedMlp(NamedTuple):
    """The names of the modules in ``down(activation(gate(x)) * up(x))``."""

    gate: str
    up: str
    down: str
    activation: str | None  # None stands for PyTorch's function silu.
    calls_gate_first: bool


class _Step:
    """A value in a symbolic run. It can be multiplied or passed on, and any other use raises."""

    __slots__ = ("_arguments", "_operation", "_steps")

    def __init__(self, steps: list["_Step"], operation: object, *arguments: "_Step") -> None:
        if not all(isinstance(argument, _Step) for argument in arguments):
            raise TypeError("an argument is not a tensor")
        self._steps, self._operation, self._arguments = steps, operation, arguments
        steps.append(self)

    def __mul__(self, other: "_Step") -> "_Step":
        return _Step(self._steps, torch.mul, self, other)


class _Namespace:
    """Stands for `self` or for a Python module in a symbolic run, and gives `find(name)` for each attribute."""

    __slots__ = ("__find",)

    def __init__(self, find: Callable[[str], object]) -> None:
        self.__find = find

    def __getattr__(self, name: str) -> object:
        return self.__find(name)


def _stand_in(value: object) -> object:
    if value is torch.nn.functional.silu:
        return lambda x: _Step(x._steps, value, x)
    return _Namespace(lambda name: _stand_in(vars(value)[name])) if isinstance(value, ModuleType) else None


def _steps_of(forward: Forward) -> list[_Step]:
    """The input, then every step of a method that has one argument and no branch, and returns its last step.

    The method's own code runs, on stand-ins for its arguments and globals and with no builtins, so it has no effect. A
    step's operation is the name of the attribute of `self` that was called, or else a function.
    """
    if not isinstance(forward, FunctionType) or forward.__closure__ or len(inspect.signature(forward).parameters) != 2:
        return []
    code = forward.__code__
    is_straight = not any(each.is_jump_target or each.opname == "STORE_GLOBAL" for each in dis.Bytecode(code))
    if not is_straight or getattr(code, "co_exceptiontable", None) or code.co_argcount != 2:
        return []
    steps: list[_Step] = []
    names = {name: _stand_in(forward.__globals__.get(name)) for name in code.co_names}
    module = _Namespace(lambda name: lambda x: _Step(steps, name, x))
    try:
        result = FunctionType(code, {**names, "__builtins__": {}})(module, _Step(steps, None))
    except Exception:
        return []
    return steps if result is steps[-1] else []


@functools.cache
def is_silu(forward: Forward) -> bool:
    return [step._operation for step in _steps_of(forward)] == [None, torch.nn.functional.silu]


def gated_mlp(forward: Forward) -> GatedMlp | None:
    steps = _steps_of(forward)
    if len(steps) != 6:
        return None
    x, *branches, product, down = steps
    if product._operation is not torch.mul or down._arguments != (product,):
        return None
    for activation, up in (product._arguments, product._arguments[::-1]):
        gate = activation._arguments[0] if len(activation._arguments) == 1 else x
        names = gate._operation, up._operation, down._operation
        is_gated = {gate, activation, up} == set(branches) and gate._arguments == up._arguments == (x,)
        if is_gated and all(isinstance(name, str) for name in names):
            named = activation._operation if isinstance(activation._operation, str) else None
            return GatedMlp(str(names[0]), str(names[1]), str(names[2]), named, branches[0] is gate)
    return None


class Run(NamedTuple):
    """Calls ``self.layer(x)`` on one variable, with no branch, no other use of it and no unknown code between them."""

    layers: tuple[str, ...]
    between: frozenset[str]  # The other attributes of `self` that are called meanwhile.


class _Event(NamedTuple):
    """A call of an attribute of `self`, a use of a variable, both at once, or with neither anything unknown."""

    attribute: str | None = None
    variable: str | None = None


_PLAIN_NODES = (
    *(ast.Return, ast.Constant, ast.Tuple, ast.List, ast.Starred, ast.keyword, ast.BinOp, ast.UnaryOp, ast.Slice),
    *(ast.operator, ast.unaryop, ast.expr_context),
)
_READING_METHODS = {"view", "reshape", "transpose", "permute", "flatten", "unflatten", "contiguous", "chunk", "split"}


def _events(node: ast.AST, this: str) -> Iterator[_Event]:
    """What the code does, in the order in which it runs. `this` is the name of the method's first parameter."""

    def inside(*nodes: ast.AST) -> Iterator[_Event]:
        return (event for each in nodes for event in _events(each, this))

    match node:
        case ast.Call(ast.Attribute(ast.Name(owner), attribute), [ast.Name(variable)], []) if owner == this:
            yield _Event(attribute, variable)
        case ast.Call(ast.Attribute(ast.Name(owner), attribute), arguments, keywords) if owner == this:
            yield from inside(*arguments, *keywords)
            yield _Event(attribute)
        case ast.Call(ast.Attribute(value, method), arguments, keywords) if method in _READING_METHODS:
            yield from inside(value, *arguments, *keywords)
        case ast.Attribute(ast.Name(owner), attribute, ast.Load()) if owner == this or attribute == "shape":
            pass
        case ast.Subscript(value, index, ast.Load()):
            yield from inside(value, index)
        case ast.Assign(targets, value):
            yield from inside(value, *targets)
        case ast.Name(variable):
            yield _Event(None, variable)
        case _ if isinstance(node, _PLAIN_NODES):
            yield from inside(*ast.iter_child_nodes(node))
        case ast.If() | ast.With() | ast.For():
            for block in (node.body, getattr(node, "orelse", [])):
                yield _Event()
                yield from inside(*block)
            yield _Event()
        case _:
            yield _Event()


def shared_input_runs(forward: Forward) -> list[Run]:
    """The runs of two calls or more in the method's source. A layer that is also called elsewhere is in none."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(forward))).body
    except (OSError, TypeError, SyntaxError, ValueError):  # It has no source, as in `python -c`.
        return []
    if not isinstance(function, ast.FunctionDef) or not function.args.args:
        return []
    events = [event for statement in function.body for event in _events(statement, function.args.args[0].arg)]
    named = [node.attr for node in ast.walk(function) if isinstance(node, ast.Attribute)]
    runs: list[Run] = []
    for first, (attribute, variable) in enumerate(events):
        if attribute is None or variable is None or any(attribute in run.layers for run in runs):
            continue
        run, between = Run((), frozenset()), set[str]()
        for event in events[first:]:
            if event.variable == variable and event.attribute and named.count(event.attribute) == 1:
                run = Run((*run.layers, event.attribute), frozenset(between))
            elif event.variable == variable or event == _Event():
                break
            elif event.attribute:
                between.add(event.attribute)
        if len(run.layers) > 1:
            runs.append(run)
    return runs
