"""Reading and redirecting names in code, whose instructions differ in each release of Python."""

import math
import operator
import traceback
import types

import pytest

from fasttx.adapters import bytecode

negated = operator.neg
STAND_INS = {"_math": types.SimpleNamespace(pow=lambda x, y: -1.0), "_negated": lambda x: 100}


def copied(fn):
    code = bytecode.redirected(fn.__code__, {("math", "pow"): "_math", ("negated",): "_negated"})
    return types.FunctionType(code, globals() | STAND_INS)


def test_only_the_given_paths_are_redirected():
    def fn(x):
        power = math.pow
        nested = [math.pow(y, x > 1) for y in (x,)] + [(lambda: negated(x > 1))()]
        return math.sqrt(x), math.pow(x, x is None), power(x, 2), math.pow(*(x, 2)), negated(x), nested

    assert copied(fn)(4) == (2.0, -1.0, -1.0, -1.0, 100, [-1.0, 100]) and fn(4)[1:5] == (1.0, 16.0, 16.0, -4)


def test_a_value_that_is_kept_is_the_real_one():
    def fn(real, holder, table):
        holder.kept = math.pow
        table["kept"] = math.pow if real else None
        assert math.pow is real and real is math.pow and real == math.pow and real in (math.pow, negated, None)
        return math.pow

    holder, table = types.SimpleNamespace(), {}
    assert copied(fn)(math.pow, holder, table) is holder.kept is table["kept"] is math.pow


def test_a_key_is_the_real_one():
    assert copied(lambda table: table[math.pow])({math.pow: 1}) == 1


def test_an_argument_is_the_real_one():
    def fn(keep, flag):
        alias = math.pow
        keep(math.pow, 1 + len([flag]) if flag else 2)
        keep(0, other=math.pow if flag else None)
        keep(alias)
        return max(math.pow(2, 2), -5), max(-5, math.pow(2 if flag else 3, 1 + flag))

    kept = []
    assert copied(fn)(lambda *args, other=None: kept.append(other or args[0]), True) == (-1.0, -1.0)
    assert kept == [math.pow] * 3


@pytest.mark.parametrize(
    "statement",
    [
        "negated.count += 1",
        "del negated.count",
        "alias = negated; alias.count += 1",
        "alias = negated; x = alias.count",
        "alias = negated; other = alias; other.count = 1",
        "alias = negated; x = lambda: alias.count",
        "alias = negated; return locals()",
        "alias = other = negated; other.count = 1",
        "x, alias = x, negated; alias.count = 1",
        "(negated if x else None).count = 1",
        "(negated or x).count = 1",
        "(negated, x)[0].count = 1",
        "negated[x](x)",
        "for alias in [negated]: x(alias)",
        "x.functions += [negated]",
        "return {negated: x}",
        "return f'{negated}'",
        "yield negated",
        "x(*x, negated)",
        "x([y for y in x], negated)",
        "x(negated, [y for y in x])",
    ],
)
def test_any_use_but_a_call_is_kept(statement):
    exec(f"def fn(x):\n    {statement}", namespace := {})
    assert [use.is_kept for use in bytecode.uses(namespace["fn"].__code__) if use.path == ("negated",)] == [True]


@pytest.mark.parametrize(
    "statement",
    [
        "negated()",
        "negated(x).count += 1",
        "negated(x)(x)",
        "negated(x, key=x, *x, **x)",
        "negated([y for y in x if y], {}, [], x and x, x < x < x, x[1:], f'{x}')",
        "negated(any(y for y in x), lambda: x, (y := x), x if x else None)",
        "negated(await x, (yield))",
        "x(x, negated(x), key=x)",
        "(negated if x else x)(x)",
        "alias = negated; alias(alias(x))",
        "x, alias = x, negated; return alias(x)",
        "checkpoint(negated, *x, use_reentrant=False)",
    ],
)
def test_a_call_is_not_kept(statement):
    exec(f"async def fn(x):\n    {statement}", namespace := {})
    assert [use.is_kept for use in bytecode.uses(namespace["fn"].__code__) if use.path == ("negated",)] == [False]


def test_handlers_and_line_numbers_hold():
    def fn():
        try:
            return negated(1) / 0
        except ZeroDivisionError as error:
            return traceback.extract_tb(error.__traceback__)[0].lineno

    assert copied(fn)() == fn() == fn.__code__.co_firstlineno + 2


def test_the_last_name_that_has_room():
    def with_names(count):
        return eval("lambda x: negated(x) if x else (" + ", ".join(f"name{i}" for i in range(count)) + ")")

    count = next(n for n in range(120, 260) if not bytecode.has_room(with_names(n + 1).__code__, 2))
    assert copied(with_names(count))(1) == 100


@pytest.mark.parametrize(("flag", "expected"), [(True, {"sin"}), (False, {"@"}), (None, {"sin", "@"})])
def test_branches(flag, expected):
    def with_else(self, x):
        for _ in range(2):
            if self.config.flag:  # noqa: SIM108
                x = math.sin(x)
            else:
                x = x @ x
        return x

    def returns_early(self, x):
        if not self.config.flag:
            return x @ x
        return math.sin(x)

    def captures_self(self, x):
        return math.sin(lambda: self) if self.config.flag else x @ x

    for fn in (with_else, returns_early, captures_self):
        reached = bytecode.reached(fn.__code__, lambda use: flag if use.path == ("self", "config", "flag") else None)
        assert {"sin", "@"} & set(reached.names) == expected
