"""What a program was doing at a site, read from its bytecode. A traceback gives only the line, which may do much."""

from __future__ import annotations

import dis
from collections.abc import Sequence

from samestep.virtual.core.sites import Site

#: For each of torch's operators that has a symbol: the symbol, and the name of its instruction in Python 3.10.
_SYMBOLS = {
    "add": ("+", "ADD"),
    "sub": ("-", "SUBTRACT"),
    "mul": ("*", "MULTIPLY"),
    "div": ("/", "TRUE_DIVIDE"),
    "floor_divide": ("//", "FLOOR_DIVIDE"),
    "remainder": ("%", "MODULO"),
    "pow": ("**", "POWER"),
    "matmul": ("@", "MATRIX_MULTIPLY"),
    "bitwise_and": ("&", "AND"),
    "bitwise_or": ("|", "OR"),
    "bitwise_xor": ("^", "XOR"),
    "index": ("[]", "SUBSCR"),
}
_BINARY = {spelling: name for name, spellings in _SYMBOLS.items() for spelling in spellings}
_COMPARISONS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge"}
_NAMED_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FAST", "LOAD_DEREF", "LOAD_SUPER_ATTR")
#: Python 3.10 keeps what these call in one slot of the stack. Every other call has a second slot, for `self`.
_CALLS_WITH_ONE_SLOT = ("CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX") if "CALL" not in dis.opmap else ()


def action_at(site: Site) -> str | None:
    """Return the name of the function that is called at the site, or torch's name for the operator there."""
    code, offset = site
    instructions = list(dis.get_instructions(code))
    position = sum(instruction.offset <= offset for instruction in instructions) - 1
    while instructions[position].opname in ("PRECALL", "EXTENDED_ARG"):  # Python 3.11 may call from the first
        position += 1
    instruction = instructions[position]
    family, _, rest = instruction.opname.partition("_")
    if family == "CALL":
        return _callee(instructions[: position + 1])
    if family in ("BINARY", "INPLACE"):
        return _BINARY.get(instruction.argrepr.removesuffix("=") if rest == "OP" else rest)
    if family == "COMPARE":
        return _COMPARISONS.get(instruction.argval)
    return "index_put" if instruction.opname == "STORE_SUBSCR" else None


def _callee(up_to_call: Sequence[dis.Instruction]) -> str | None:
    """The last name that was loaded into the place on the stack that the call's result takes."""
    depth, depths_at_targets, loads = 0, dict[int, int](), []
    for instruction in up_to_call:
        depth = depths_at_targets.get(instruction.offset, depth)
        if instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            depths_at_targets[instruction.argval] = depth + _effect(instruction, jumps=True)
        depth += _effect(instruction, jumps=False)
        if instruction.opname.startswith(_NAMED_LOADS) and isinstance(instruction.argval, str):
            loads.append((depth, instruction.argval))
    highest = depth + (up_to_call[-1].opname not in _CALLS_WITH_ONE_SLOT)
    return next((name for loaded_at, name in reversed(loads) if loaded_at <= highest), None)


def _effect(instruction: dis.Instruction, *, jumps: bool) -> int:
    return dis.stack_effect(instruction.opcode, instruction.arg, jump=jumps)
