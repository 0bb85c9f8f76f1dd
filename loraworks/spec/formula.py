"""The arithmetic formula of a `multi` grader. Python parses it, and only this module evaluates it."""

import ast
import math
import operator
import re
from collections.abc import Callable, Collection, Mapping

from loraworks.errors import did_you_mean

Formula = Callable[[Mapping[str, float]], float]

_OPERATORS: dict[type[ast.AST], Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_OF_ONE: dict[str, Callable[[float], float]] = {
    "abs": abs,
    "floor": math.floor,
    "ceil": math.ceil,
    "exp": math.exp,
    "sqrt": math.sqrt,
    "log": math.log,
}
_OF_SEVERAL: dict[str, Callable[..., float]] = {"min": min, "max": max}
_MAX_DEPTH = 100
_NOT_ARITHMETIC = (
    "should be a formula of numbers, the keys of graders, + - * / ^, parentheses and the functions "
    f"{', '.join(_OF_SEVERAL | _OF_ONE)}, such as 0.8 * correct + 0.2 * format."
)


def parse_formula(text: str, variables: Collection[str]) -> Formula:
    """Return a function of the variables' values, or raise `ValueError` with the rest of a sentence."""
    # Each name gets a leading underscore, so that a key such as `class` is no keyword.
    source = re.sub(r"(?<![\w.])(?=[A-Za-z_])", "_", " ".join(text.split())).replace("^", "**")
    try:
        return _compile(ast.parse(source, mode="eval").body, variables, _MAX_DEPTH)
    except (SyntaxError, MemoryError, RecursionError, OverflowError):
        raise ValueError(_NOT_ARITHMETIC) from None


def _compile(node: ast.expr, variables: Collection[str], depth_left: int) -> Formula:
    def call(function: Callable[..., float], *arguments: ast.expr) -> Formula:
        compiled = [_compile(argument, variables, depth_left - 1) for argument in arguments]
        return lambda values: float(function(*(each(values) for each in compiled)))

    if not depth_left:
        raise ValueError(f"should be nested at most {_MAX_DEPTH} operations deep. Simplify it.")
    match node:
        case ast.Constant(value=int() | float() as value):
            number = float(value)
            return lambda values: number
        case ast.Name(id=prefixed):
            if (name := prefixed.removeprefix("_")) not in variables:
                hint = did_you_mean(name, variables) or f" They are {', '.join(variables)}."
                raise ValueError(f'has "{name[:60]}", which is not one of the keys of graders.{hint}')
            return operator.itemgetter(name)
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return call(_OPERATORS[type(op)], left, right)
        case ast.Call(func=ast.Name(id=prefixed), args=[_, *others] as arguments, keywords=[]):
            if function := (_OF_SEVERAL if others else _OF_ONE).get(prefixed.removeprefix("_")):
                return call(function, *arguments)
    raise ValueError(_NOT_ARITHMETIC)
