"""Reading the ledger's history of one step: its peak, the lines that held the bytes, and its timeline."""

from __future__ import annotations

import collections
import functools
import linecache
import re
from collections.abc import Iterable, Sequence
from typing import cast

from samestep.records.source import location, module_path
from samestep.records.usage import ACTIVATIONS, BUFFERS, GRADIENTS, KINDS, Level, Phase, Share, Timeline
from samestep.virtual.core import sites
from samestep.virtual.core.ledger import Booking

#: The marks in a history between which samestep itself was at work. Every other mark names the phase that begins.
PAUSE, RESUME = "pause", "resume"
_MOMENTS = 32
_ASKS_FOR_TRITON = re.compile(r"triton_available|has_triton", re.IGNORECASE)

History = Sequence[Booking | str]


class Footprint:
    """Follows the memory of one process from each stretch of its history to the next."""

    def __init__(self, *, with_lines: bool) -> None:
        self._with_lines = with_lines
        #: The bookings that are live, in the order in which they were made.
        self._live: dict[Booking, None] = {}
        self._phase: Phase = "loading"
        self.uncounted_files: set[str] = set()
        #: The most activations in a forward pass of the latest stretch.
        self.activations = Level()

    def read(self, history: History) -> tuple[Level, Level, Timeline]:
        """Return the peak of the next stretch, what is left at its end, and its timeline."""
        self._name_survivors(history)
        if self._with_lines:
            self._leave_out_fallbacks(history)
        before, live, phase, pauses = dict(self._live), self._live, self._phase, 0
        held = dict.fromkeys(KINDS, 0)
        for booking in live:
            held[booking.kind or ACTIVATIONS] += booking.size
        total = sum(held.values())
        # The highest moment of each phase within each part of the stretch: its bytes, its position and its kinds.
        moments: dict[tuple[int, Phase], tuple[int, int, dict[str, int]]] = {}
        for position, entry in enumerate(history):
            if isinstance(entry, str):
                pauses += (entry == PAUSE) - (entry == RESUME)
                phase = phase if entry in (PAUSE, RESUME) else cast(Phase, entry)
            else:
                change = entry.size if _toggle(live, entry) else -entry.size
                held[entry.kind or ACTIVATIONS] += change
                total += change
            key = (position * _MOMENTS // len(history), phase)
            if not pauses and (key not in moments or total > moments[key][0]):
                moments[key] = (total, position, dict(held))
        self._phase = phase
        ordered = sorted(moments.items(), key=lambda moment: moment[1][1]) or [((0, phase), (total, -1, held))]
        (_, peak_phase), (peak, peak_position, _) = max(ordered, key=lambda moment: moment[1][0])
        forward = (moment for (_, own_phase), moment in ordered if own_phase == "forward")
        _, position, kinds = max(forward, key=lambda moment: moment[2][ACTIVATIONS], default=(0, -1, {ACTIVATIONS: 0}))
        shares = [share for share in self._shares_at(before, history, position) if share.kind == ACTIVATIONS]
        self.activations = Level(kinds[ACTIVATIONS], "forward", shares)
        timeline = Timeline(
            [own_phase for (_, own_phase), _ in ordered],
            {kind: [kinds[kind] for _, (_, _, kinds) in ordered] for kind in KINDS},
        )
        return (
            Level(peak, peak_phase, self._shares_at(before, history, peak_position)),
            Level(total, phase, self._shares(live)),
            timeline,
        )

    def _name_survivors(self, history: History) -> None:
        """Tell kinds by lifetime, which holds wherever a library keeps its tensors.

        What a backward pass makes and leaves is a gradient. What lives through a whole step is a buffer.
        """
        live = dict(self._live)
        at_backward: set[Booking] | None = None
        for entry in (*history, "end"):
            if not isinstance(entry, str):
                _toggle(live, entry)
            elif entry not in (PAUSE, RESUME):
                for booking in live.keys() - (live.keys() if at_backward is None else at_backward):
                    booking.kind = booking.kind or GRADIENTS
                at_backward = set(live) if entry == "backward" else None
        for booking in live.keys() & self._live.keys():
            booking.kind = booking.kind or BUFFERS

    def _leave_out_fallbacks(self, history: History) -> None:
        """Libraries find no Triton on virtual devices, and their plain paths make temporaries that no GPU would."""
        for entry in history:
            if isinstance(entry, str) or entry.kind or entry in self._live or entry.site is None:
                continue
            if _has_triton_path(file := entry.site[0].co_filename):
                entry.size = 0
                self.uncounted_files.add(location(file, 0).rpartition(":")[0])

    def _shares_at(self, before: dict[Booking, None], history: History, position: int) -> list[Share]:
        live = dict(before) if self._with_lines else {}
        for entry in history[: position + 1] if self._with_lines else ():
            if not isinstance(entry, str):
                _toggle(live, entry)
        return self._shares(live)

    def _shares(self, bookings: Iterable[Booking]) -> list[Share]:
        if not self._with_lines:
            return []
        return shares_of((booking.kind or ACTIVATIONS, booking.site, booking.size) for booking in bookings)


@functools.cache
def _has_triton_path(filename: str) -> bool:
    return any(map(_ASKS_FOR_TRITON.search, linecache.getlines(filename)))


def _toggle(live: dict[Booking, None], booking: Booking) -> bool:
    """Apply one entry of a history, and return whether it took memory. A booking's second entry releases it."""
    if booking in live:
        del live[booking]
        return False
    live[booking] = None
    return True


def shares_of(items: Iterable[tuple[str, sites.Site | None, int]]) -> list[Share]:
    """Add up sizes by kind and line, with the largest sum first."""
    by_site = collections.defaultdict(list)
    for kind, site, size in items:
        by_site[kind, site].append(size)
    by_line: dict[tuple[str, str, str | None, str], list[int]] = collections.defaultdict(list)
    for (kind, site), sizes in by_site.items():
        by_line[(kind, *_line_of(site))] += sizes
    shares = (Share(*line, sum(sizes), len(sizes)) for line, sizes in by_line.items())
    return sorted(shares, key=lambda share: (-share.bytes, share.location, share.kind))


def _line_of(site: sites.Site | None) -> tuple[str, str | None, str]:
    if site is None:
        return "", None, ""
    line, code = sites.site_location(site), site[0]
    function = getattr(code, "co_qualname", code.co_name)  # Python 3.10 has no qualified name here
    return line, sites.site_source(site), f"{module_path(code.co_filename)}:{function}"
