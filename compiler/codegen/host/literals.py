"""Python's numbers, strings and arithmetic as C++. The `py::` functions are in include/numbers.h."""

import ast
import math

from compiler.loops.expr import Real
from compiler.loops.index import Apply, Atom, Size, show
from compiler.records.errors import ExportError

_INFIX = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<",
    ast.RShift: ">>", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=",
    ast.And: "&&", ast.Or: "||",
}  # fmt: skip
_PREFIX = {ast.USub: "-", ast.UAdd: "+", ast.Not: "!", ast.Invert: "~"}
_BY_HELPER = {"//": "py::floordiv", "%": "py::mod", "min": "py::min", "max": "py::max"}
_ELEMENTARY = (
    "sqrt",
    "exp",
    "log",
    "log2",
    "log10",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
)
# Of one argument, by their names without a module.
_FUNCTIONS = {
    **{name: f"__builtin_{name}" for name in _ELEMENTARY},
    **{name: f"py::{name}" for name in ("abs", "floor", "ceil", "round")},
    "int": "i64", "trunc": "i64", "float": "double", "bool": "bool", "neg": "-",
}  # fmt: skip


def number_literal(number: bool | int | float) -> str:
    if isinstance(number, bool):
        return str(number).lower()
    if isinstance(number, int):
        if not -(2**63) <= number < 2**63:
            raise ExportError(f"the number {number} does not fit in 64 bits")
        return "INT64_MIN" if number == -(2**63) else str(number)
    if math.isnan(number):
        return '__builtin_nan("")'
    return repr(float(number)) if math.isfinite(number) else f"{'-' if number < 0 else ''}__builtin_inf()"


def string_literal(text: str) -> str:
    """Every byte that could end the literal, or begin an escape or a trigraph, is written in octal."""
    encoded = text.encode("utf-8", errors="backslashreplace")
    plain = range(ord(" "), ord("~") + 1)
    return '"{}"'.format("".join(chr(b) if b in plain and chr(b) not in '"\\?' else f"\\{b:03o}" for b in encoded))


def size_code(size: Size | Real) -> str:
    if isinstance(size, Real):
        return size.name
    return number_literal(size) if isinstance(size, int) else show(size, _atom)


def sizes_code(sizes: tuple[Size, ...]) -> str:
    return f"{{{', '.join(map(size_code, sizes))}}}"


def arithmetic_code(python: str) -> str:
    """An expression over named numbers, with Python's meaning. Its type is the one that Python's value has."""
    return _translate(ast.parse(python, mode="eval").body)


def _atom(atom: Atom) -> str:
    if isinstance(atom, Apply):
        return f"{_BY_HELPER[atom.op]}({size_code(atom.left)}, {size_code(atom.right)})"
    return repr(atom)


def _translate(node: ast.expr) -> str:
    match node:
        case ast.Name("inf" | "nan" as name) | ast.Attribute(ast.Name("math"), "inf" | "nan" as name):
            return number_literal(float(name))
        case ast.Name(name):
            return name
        case ast.Constant(bool() | float() as number):
            return number_literal(number)
        case ast.Constant(int() as number):
            return f"i64({number_literal(number)})"
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as number)):
            return f"i64({number_literal(-number)})"
        case ast.UnaryOp(op, operand):
            return f"({_PREFIX[type(op)]}{_translate(operand)})"
        case ast.BinOp(left, op, right):
            return _binary(op, left, right)
        case ast.BoolOp(op, values):
            return f"({f' {_INFIX[type(op)]} '.join(map(_translate, values))})"
        case ast.Compare(left, ops, others) if all(type(op) in _INFIX for op in ops):
            pairs = zip([left, *others], ops, others)
            return f"({' && '.join(f'{_translate(a)} {_INFIX[type(op)]} {_translate(b)}' for a, op, b in pairs)})"
        case ast.IfExp(test, chosen, otherwise):
            return f"({_translate(test)} ? {_translate(chosen)} : {_translate(otherwise)})"
        case ast.Call(ast.Name(name) | ast.Attribute(_, name), [_, *_] as arguments, []):
            if code := _call(name.removeprefix("_").removeprefix("sym_"), [_translate(each) for each in arguments]):
                return code
    raise ExportError(f"an exported library cannot compute `{ast.unparse(node)}` from a dynamic size")


def _binary(op: ast.operator, left: ast.expr, right: ast.expr) -> str:
    a, b = _translate(left), _translate(right)
    match op:
        case ast.Div():
            return f"(double({a}) / {b})"
        case ast.FloorDiv():
            return f"py::floordiv({a}, {b})"
        case ast.Mod():
            return f"py::mod({a}, {b})"
        case ast.Pow():
            return f"py::pow(double({a}), {b})" if isinstance(right, ast.UnaryOp) else f"py::pow({a}, {b})"
    return f"({a} {_INFIX[type(op)]} {b})"


def _call(name: str, arguments: list[str]) -> str | None:
    first, *rest = arguments
    if not rest:
        return f"({_FUNCTIONS[name]}({first}))" if name in _FUNCTIONS else None
    if name in ("min", "max"):
        return f"py::{name}({first}, {_call(name, rest) if rest[1:] else rest[0]})"
    if name == "pow" and len(rest) == 1:
        return f"py::pow(double({first}), {rest[0]})"
    if name == "log" and len(rest) == 1:
        return f"(__builtin_log({first}) / __builtin_log({rest[0]}))"
    return None
