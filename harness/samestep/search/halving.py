"""Binary search that steps around candidates without a verdict."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from samestep.search.probe import Verdict

#: A function that gives the verdict on a candidate, from its index and the number still in question.
Test = Callable[[int, int], Verdict]


def find_boundary(count: int, test: Test) -> tuple[int, int]:
    """Return a good and a bad index with only unknown ones between. Index 0 must be good, and the last bad."""
    good, bad = 0, count - 1
    unknown: set[int] = set()
    while open_ones := [index for index in range(good + 1, bad) if index not in unknown]:
        # Broken candidates come in stretches, so take the middle of the longest stretch that is still untried.
        walls = [good, *sorted(index for index in unknown if good < index < bad), bad]
        left, right = max(itertools.pairwise(walls), key=lambda pair: pair[1] - pair[0])
        index = (left + right) // 2
        verdict = test(index, len(open_ones))
        if verdict == "good":
            good = index
        elif verdict == "bad":
            bad = index
        else:
            unknown.add(index)
    return good, bad
