"""The tool of agent-smollm2.yaml. It parses what the model gives it, and never passes that to `eval`."""

import ast
import operator

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Works out arithmetic.

    Args:
        expression: Numbers with + - * /
    """
    return f"{_value_of(ast.parse(expression.strip(), mode='eval').body):.8g}"


def _value_of(node: ast.expr) -> float:
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_value_of(node.left), _value_of(node.right))
    raise ValueError("only numbers and + - * / are allowed")
