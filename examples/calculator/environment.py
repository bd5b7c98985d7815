"""An episode in which the model may call a calculator before it answers."""

import ast
import operator
import re
from fractions import Fraction

_CALL = re.compile(r"calc\((.{1,200})\)")
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def _value(node: ast.expr) -> Fraction:
    """Numbers and the four operations alone: what a model writes is never run as code."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return Fraction(str(value))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("not arithmetic")


def calculate(expression: str) -> str:
    try:
        return str(_value(ast.parse(expression.strip(), mode="eval").body))
    except (SyntaxError, ValueError, ZeroDivisionError):
        return "error"


class Calculator:
    """One is made for each episode, from the columns of its row."""

    def __init__(self, answer: int) -> None:
        self.answer = answer

    def step(self, reply: str) -> str | float:
        """Text is shown to the model as the tool's result. A number ends the episode with that reward."""
        if call := _CALL.search(reply):
            return calculate(call[1])
        return float(re.findall(r"\d+", reply.replace(",", ""))[-1:] == [str(self.answer)])
