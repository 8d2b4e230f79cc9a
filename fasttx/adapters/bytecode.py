"""The dotted names that a function's code reads, and a copy of the code that reads some of them from elsewhere.

The one edit is to the operand of a LOAD_GLOBAL, so no instruction moves, and jumps, handlers and line numbers hold.
"""

import bisect
import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import NamedTuple

Path = tuple[str, ...]  # a variable, and then attributes

_FLAG_BITS = 1  # of LOAD_GLOBAL's operand, below the index of the name
_PASSED_OVER = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "PUSH_NULL", "TO_BOOL")
_PUSH_ONLY = (
    *("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT", "LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF"),
    *("LOAD_CLOSURE", "LOAD_BUILD_CLASS", "PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "JUMP_FORWARD"),
)
_NO_RESULT = ("POP_", "STORE_", "DELETE_", "END_FOR")
_JUMPS_TO_FOLLOW = ("JUMP_FORWARD", "FOR_ITER", "SEND")  # the last two exit a comprehension's or an await's loop
_NULL_FOLLOWS_CALLEE = sys.version_info >= (3, 13)  # on the stack of a call; before that version it precedes the callee
_NEVER_FALLS_THROUGH = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACK")


class Use(NamedTuple):
    path: Path
    is_global: bool
    is_kept: bool  # anything but a call is done with it, at once or through a local, so a stand-in would show
    first: int  # the index of its first instruction
    end: int
    consumer: "Consumer"


class Consumer(NamedTuple):
    """The instruction that takes a value from the stack."""

    instruction_index: int
    opname: str
    calls_value: bool  # the value is the callee of this call, and no argument
    assigned_local: str | None  # the local variable that it stores the value in


@functools.lru_cache(4096)
def _instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(dis.get_instructions(code))


def _following(code: CodeType, start: int) -> Iterator[tuple[int, dis.Instruction]]:
    ops = _instructions(code)
    return ((i, ops[i]) for i in range(start, len(ops)) if ops[i].opname not in _PASSED_OVER)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _index_at(code: CodeType, offset: int) -> int:
    return bisect.bisect_left(_instructions(code), offset, key=lambda op: op.offset)


def _variables(op: dis.Instruction) -> tuple[str, ...]:
    """Python 3.13 joins two loads or stores into one instruction."""
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def find_consumer(code: CodeType, start: int, depth: int = 0) -> Consumer:
    """Find the consumer of the value that has `depth` stack entries above it before instruction `start`."""
    ops, index = _instructions(code), start
    while True:
        op = ops[index]
        jumps = op.opname in _JUMPS_TO_FOLLOW
        new_depth = depth + dis.stack_effect(op.opcode, op.arg, jump=jumps)
        if op.opname in ("COPY", "SWAP"):
            consumes = op.argval > depth
        elif op.opname.startswith(_PUSH_ONLY) or (op.opname.startswith("BUILD_") and op.arg == 0):
            consumes = False
        else:  # an instruction's result takes the slot of its lowest operand
            consumes = depth == 0 or new_depth < (0 if op.opname.startswith(_NO_RESULT) else 1)
        if consumes or op.opname.startswith(("RETURN_", "RAISE_", "RERAISE", "JUMP_BACKWARD")):
            is_call = op.opname.startswith("CALL") and "INTRINSIC" not in op.opname
            calls_value = is_call and new_depth == (0 if _NULL_FOLLOWS_CALLEE else -1)
            local = _variables(op)[depth] if op.opname.startswith("STORE_FAST") else None
            return Consumer(index, op.opname, calls_value, local)
        index, depth = _index_at(code, op.argval) if jumps else index + 1, new_depth


def read_attributes(code: CodeType, end: int) -> tuple[Path, int, Consumer]:
    """Follow the attribute loads on the result of instruction `end - 1`.

    Returns their names, the index after the last of them, and the consumer of the last attribute's value.
    """
    names = []
    for index, op in _following(code, end):
        if op.opname != "LOAD_ATTR":
            break
        names.append(op.argval)
        end = index + 1
    last = _instructions(code)[end - 1]
    pushes_null = last.opname in ("LOAD_GLOBAL", "LOAD_ATTR") and (last.arg or 0) & _FLAG_BITS
    return tuple(names), end, find_consumer(code, end, int(bool(pushes_null) and _NULL_FOLLOWS_CALLEE))


def find_attribute_loads(code: CodeType, name: str) -> list[int]:
    """Return the index of each instruction that reads the attribute `name`."""
    return [i for i, op in enumerate(_instructions(code)) if op.opname == "LOAD_ATTR" and op.argval == name]


def _iter_loads(code: CodeType) -> Iterator[Use]:
    """Yield each load of a variable's value. `is_kept` is True unless its consumer calls it."""
    cells = {*code.co_cellvars, *code.co_freevars}  # LOAD_FAST reads such a cell itself, to build a closure
    for first, op in enumerate(_instructions(code)):
        is_local = "LOAD_FAST" in op.opname and op.opname != "LOAD_FAST_AND_CLEAR"
        if not is_local and op.opname not in ("LOAD_GLOBAL", "LOAD_DEREF"):
            continue
        variables = _variables(op)
        if op.opname.count("LOAD_FAST") == 2 and variables[0] not in cells:
            consumer = find_consumer(code, first + 1, depth=1)
            yield Use(variables[:1], False, not consumer.calls_value, first, first, consumer)
        if not (is_local and variables[-1] in cells):
            attributes, end, consumer = read_attributes(code, first + 1)
            path = (variables[-1], *attributes)
            yield Use(path, op.opname == "LOAD_GLOBAL", not consumer.calls_value, first, end, consumer)


def _is_checkpointed(code: CodeType, use: Use, previous: Use | None) -> bool:
    """Whether `use` is the first argument of a `checkpoint`, which only calls it."""
    if previous is None or previous.path[-1] != "checkpoint" or previous.is_kept:
        return False
    is_argument = use.consumer.opname.startswith(("CALL", "BUILD_LIST", "BUILD_TUPLE"))
    return is_argument and next(_following(code, previous.end))[0] == use.first


@functools.lru_cache(4096)
def uses(code: CodeType) -> tuple[Use, ...]:
    """Those of `code` itself, without the functions nested in it."""
    loads = list(_iter_loads(code))
    loads = [
        use._replace(is_kept=False) if _is_checkpointed(code, use, previous) else use
        for use, previous in zip(loads, [None, *loads], strict=False)
    ]
    kept_locals = {use.path[0] for use in loads if not use.is_global and (use.is_kept or len(use.path) > 1)}
    if any(use.is_global and use.path[0] in ("locals", "vars") for use in loads):
        kept_locals.update(code.co_varnames)
    return tuple(
        use if (local := use.consumer.assigned_local) is None or local in kept_locals else use._replace(is_kept=False)
        for use in loads
    )


def is_assigned(code: CodeType, free_variable: str) -> bool:
    ops = (op for inner in with_nested(code) for op in _instructions(inner))
    return any(op.opname in ("STORE_DEREF", "DELETE_DEREF") and op.argval == free_variable for op in ops)


def has_room(code: CodeType, count: int) -> bool:
    """Whether so many more names fit an operand of one byte."""
    return all(len(inner.co_names) + count <= 256 >> _FLAG_BITS for inner in with_nested(code))


def redirected(code: CodeType, heads: Mapping[Path, str]) -> CodeType:
    """Each of these paths starts at the global given for it, unless its value is kept. Needs `has_room`."""
    raw, names = bytearray(code.co_code), (*code.co_names, *heads.values())
    for use in uses(code):
        if use.is_global and not use.is_kept and use.path in heads:
            operand = _instructions(code)[use.first].offset + 1
            raw[operand] = names.index(heads[use.path]) << _FLAG_BITS | raw[operand] & _FLAG_BITS
    constants = tuple(redirected(x, heads) if isinstance(x, CodeType) else x for x in code.co_consts)
    return code.replace(co_code=bytes(raw), co_names=names, co_consts=constants)


class Reached(NamedTuple):
    uses: list[Use]
    names: list[str]  # of every global and attribute that is read, and "@" for each matrix product


def reached(code: CodeType, truth: Callable[[Use], bool | None]) -> Reached:
    """What can run, but for exception handlers, if each `if name:` goes as `truth` says. None goes both ways."""
    ops, jumps = _instructions(code), {}
    for use in uses(code):
        i, op = next(_following(code, use.end))
        if "JUMP" in op.opname and op.opname.endswith(("IF_TRUE", "IF_FALSE")) and (value := truth(use)) is not None:
            jumps[i] = value == op.opname.endswith("TRUE")
    live, pending = set(), [0]
    while pending:
        if (i := pending.pop()) in live or i == len(ops):
            continue
        live.add(i)
        if ops[i].opcode in dis.hasjrel and jumps.get(i) is not False:
            pending.append(_index_at(code, ops[i].argval))
        if not ops[i].opname.startswith(_NEVER_FALLS_THROUGH) and jumps.get(i) is not True:
            pending.append(i + 1)
    names = [ops[i].argval for i in live if ops[i].opcode in dis.hasname]
    names += ["@" for i in live if ops[i].argrepr == "@"]
    return Reached([use for use in uses(code) if use.first in live], names)
