"""Selecting cases as pytest's -k does: parts of an id, joined by `and`, `or`, `not` and brackets."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable, Sequence

from samestep.errors import UsageError
from samestep.scenario.case import Case
from samestep.scenario.names import nearest_name

Test = Callable[[str], bool]


def select(cases: Sequence[Case], expression: str | None = None, ids: Sequence[str] = ()) -> list[Case]:
    known = {case.id for case in cases}
    for name in ids:
        if name not in known:
            nearest = nearest_name(name, known)
            raise UsageError(f"no case has the id {name!r}" + (f"; did you mean {nearest!r}?" if nearest else ""))
    test = _Parser(expression).parse() if expression and expression.strip() else lambda _: True
    chosen = [case for case in cases if (not ids or case.id in ids) and test(searched_text(case))]
    if not chosen:
        raise UsageError(f"-k {expression!r} selects none of the {len(cases)} cases; `samestep list` shows their ids")
    return chosen


def shard_of(cases: Sequence[Case], index: int, count: int) -> list[Case]:
    """Return shard `index`, counted from 1. Cases are dealt out in turn, which spreads slow ones evenly."""
    return list(cases[index - 1 :: count])


def selection_digest(cases: Sequence[Case]) -> str:
    """Return a digest of the selected cases, which all shards of one run share wherever their checkouts lie."""
    return hashlib.sha256(repr([(case.scenario, case.id) for case in cases]).encode()).hexdigest()[:16]


def searched_text(case: Case) -> str:
    return f"{case.file.name if case.file else ''} {case.id}".lower()


class _Parser:
    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._words = re.findall(r"[()]|[^\s()]+", expression)[::-1]

    def parse(self) -> Test:
        try:
            test = self._any()
        except RecursionError:
            raise self._error("nested too deeply") from None
        if self._words:
            raise self._error(f"expected `and` or `or` before {self._words[-1]!r}")
        return test

    def _any(self) -> Test:
        tests = [self._all()]
        while self._take("or"):
            tests.append(self._all())
        return lambda text: any(test(text) for test in tests)

    def _all(self) -> Test:
        tests = [self._term()]
        while self._take("and"):
            tests.append(self._term())
        return lambda text: all(test(text) for test in tests)

    def _term(self) -> Test:
        if self._take("not"):
            negated = self._term()
            return lambda text: not negated(text)
        if self._take("("):
            inner = self._any()
            if not self._take(")"):
                raise self._error("a bracket is not closed")
            return inner
        if not self._words or self._words[-1] in ("and", "or", ")"):
            raise self._error("a name is missing")
        word = self._words.pop().lower()
        return lambda text: word in text

    def _take(self, word: str) -> bool:
        found = self._words[-1:] == [word]
        if found:
            self._words.pop()
        return found

    def _error(self, problem: str) -> UsageError:
        return UsageError(f"-k {self._expression!r}: {problem}")
