"""Following the peaks of each GPU through the phases of a job."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from samestep.records.fit import FitPhase, Peak, RankFit
from samestep.virtual.core import devices, hollow, ledger, sites
from samestep.virtual.stand_ins import libraries


@dataclasses.dataclass
class _Highest:
    allocated: int = 0
    reserved: int = 0
    occupied: int = 0
    site: sites.Site | None = None

    def raise_to(self, allocated: int, reserved: int, occupied: int, site: sites.Site | None) -> None:
        if allocated > self.allocated:
            self.allocated, self.site = allocated, site
        self.reserved, self.occupied = max(self.reserved, reserved), max(self.occupied, occupied)


class Gauge:
    """A stretch of the run gets its name when it ends, since weights are gathered before anything says "save"."""

    def __init__(self, phase: FitPhase) -> None:
        self.phase = phase
        self._is_held = False
        self._stretch: dict[int, _Highest] = {}
        self._highest: dict[tuple[FitPhase, int], _Highest] = {}
        for account in ledger.accounts.values():
            account.on_allocation = self._note

    def begin(self, phase: FitPhase) -> None:
        if self._is_held:
            return
        stretch, self._stretch = self._stretch, {}
        for gpu, own in stretch.items():
            self._highest.setdefault((self.phase, gpu), _Highest()).raise_to(*vars(own).values())
        self.phase = phase
        for account in (each for each in ledger.accounts.values() if each.all.bytes):
            self._note(account, None)

    def rename(self, phase: FitPhase) -> None:
        self.phase = self.phase if self._is_held else phase

    @contextlib.contextmanager
    def during(self, phase: FitPhase) -> Iterator[None]:
        before, was_held = self.phase, self._is_held
        self.begin(phase)
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = was_held
            self.begin("training" if before in ("loading", "resuming") else before)

    def write_to(self, fit: RankFit) -> None:
        self._is_held = False
        self.begin(self.phase)
        fit.peaks = [
            Peak(
                phase,
                devices.name_on_machine(gpu),
                own.allocated,
                own.reserved,
                own.occupied,
                *((sites.site_location(own.site), sites.site_source(own.site)) if own.site else ()),
            )
            for (phase, gpu), own in self._highest.items()
        ]
        fit.host_bytes = ledger.host.highest_peak if ledger.host else 0
        fit.assumptions, fit.was_compiled = list(hollow.assumptions), libraries.has_skipped_compiling()

    def _note(self, account: ledger.Account, site: sites.Site | None) -> None:
        assert account.allocator
        own = self._stretch.get(account.index) or self._stretch.setdefault(account.index, _Highest())
        own.raise_to(account.all.bytes, account.allocator.reserved, account.allocator.occupied, site)
