"""A library call as C++: its arguments in the order and the types of the op's schema. See include/argument.h."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from compiler.bridge.dispatcher import OpOverload, schema_of
from compiler.bridge.shim import enum_code
from compiler.codegen.host.literals import number_literal, size_code, string_literal
from compiler.loops.expr import Real
from compiler.loops.index import Index
from compiler.loops.program import Operand
from compiler.records.errors import ExportError

_WHOLE_NUMBERS = ("IntType", "SymIntType", "ScalarTypeType", "LayoutType", "MemoryFormatType")
_PRODUCTS = {
    torch.ops.aten.addmm.default: "aoti_torch_cpu_addmm_out",
    torch.ops.aten.baddbmm.default: "aoti_torch_cpu_baddbmm_out",
}
_RETURN_LETTERS = {"Tensor": "T", "Optional[Tensor]": "?", "List[Tensor]": "L", "int": "-", "float": "-", "bool": "-"}


@dataclass(frozen=True)
class OperatorCall:
    statement: str
    boxed: bool  # it needs include/boxed.cpp


def write_call(
    op: OpOverload,
    named: Mapping[str, Any],
    tensor: Callable[[Operand], str],
    results: Sequence[tuple[str, tuple[int, ...]]],
) -> OperatorCall:
    """`named` has every argument. Each of `results` is a tensor variable, and the path to it in what `op` returns."""
    schema, encoder = schema_of(op), _Encoder(op, tensor)
    arguments = [encoder.encode(named[formal.name], formal.real_type, formal.N) for formal in schema.arguments]
    letters = [_RETURN_LETTERS.get(str(returned.type)) for returned in schema.returns]
    dispatch = "call_boxed" if encoder.boxed or None in letters else "call_stable"
    if op in _PRODUCTS and named["self"].array.dtype.is_floating_point:
        dispatch = f"call_product<{_PRODUCTS[op]}>"
    places = []
    for variable, path in results:
        position, item, *_ = (*path, 0) if len(letters) > 1 else (0, *path, 0)
        places.append(f"{{&{variable}, {position}, {item}}}")
    fields = [
        string_literal(schema.name),
        string_literal(schema.overload_name),
        f"{{{', '.join(arguments)}}}",
        string_literal("".join(letter or "-" for letter in letters)),
        f"{{{', '.join(places)}}}",
    ]
    return OperatorCall(f"frame.call({dispatch}, {{{', '.join(fields)}}});", dispatch == "call_boxed")


class _Encoder:
    def __init__(self, op: OpOverload, tensor: Callable[[Operand], str]) -> None:
        self._op, self._tensor = op, tensor
        self.boxed = False

    def encode(self, value: Any, formal: Any, length: int | None = None) -> str:
        kind = formal.kind()
        if kind == "OptionalType":
            return "none()" if value is None else f"some({self.encode(value, formal.getElementType(), length)})"
        if kind == "ListType":
            items = value if isinstance(value, list | tuple) else [value] * (length or 1)
            return f"list({{{', '.join(self.encode(item, formal.getElementType()) for item in items)}}})"
        if isinstance(value, Operand) and kind == "TensorType":
            return f"tensor({self._tensor(value)})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return f"integer({enum_code(value)})"
        if kind == "DeviceObjType" and torch.device(value).type == "cpu":
            return "cpu()"
        if kind == "StringType":
            return f"text({string_literal(value)}, {len(value.encode())})"
        if isinstance(value, int | float | complex | Index | Real):
            return self._number(value, kind)
        raise ExportError(f"an exported library cannot pass {value!r} to {self._op} as a {formal}")

    def _number(self, value: Any, kind: str) -> str:
        if isinstance(value, complex):
            self.boxed = True
            return f"complex({number_literal(value.real)}, {number_literal(value.imag)})"
        code = size_code(value) if isinstance(value, Index | Real) else number_literal(value)
        if kind in _WHOLE_NUMBERS:
            return f"integer({code})"
        if kind in ("FloatType", "BoolType"):
            return f"{'real' if kind == 'FloatType' else 'flag'}({code})"
        self.boxed = True
        maker = "flag" if isinstance(value, bool) else "real" if isinstance(value, float | Real) else "integer"
        return f"{maker}({code})"
