"""Broken device rules: raised as CUDA would raise them, and remembered as findings."""

from __future__ import annotations

import collections
import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

from samestep.records.finding import Finding
from samestep.virtual.core.misplacement import operation_of
from samestep.virtual.core.sites import caller, current_stack, site_location, site_source

#: Whether a broken rule is recorded and the program carries on, instead of getting an error.
keep_going = False
#: These functions are told of every raised error, and once of each error that `keep_going` lets pass.
listeners: list[Callable[[Finding, Exception], None]] = []

_recorded: dict[tuple[str, str | None], Finding] = {}
_recently_raised: collections.deque[tuple[str, Finding]] = collections.deque(maxlen=16)


def report(error: Exception, operation: str, summary: str | None = None, tensors: Sequence[Any] = ()) -> None:
    """Raise `error` for `operation` on `tensors`, or record it and return."""
    site = caller()
    key = (operation, site_location(site))
    if keep_going and key in _recorded:
        return
    finding = _finding(operation, summary, tensors, key[1], site_source(site))
    finding = dataclasses.replace(finding, kind=operation_of(error, current_stack()) or operation)
    for listener in listeners:
        listener(finding, error)
    if not keep_going:
        error.__dict__["samestep_finding"] = finding
        _recently_raised.append((str(error), finding))
        raise error
    _recorded[key] = finding


def recorded_findings() -> list[Finding]:
    """Return the findings that `keep_going` has let pass in this process, one for each operation and line."""
    return list(_recorded.values())


def finding_for(exception: BaseException) -> Finding | None:
    """The `placement` finding behind `exception`, or None if no broken rule caused it."""
    links = chain(exception)
    for link in links:
        finding: Finding | None = link.__dict__.get("samestep_finding")
        if finding is not None:
            return finding
    # DataParallel and C++ futures raise a new exception that only quotes the first.
    quoted = (found for text, found in reversed(_recently_raised) if any(text in str(link) for link in links))
    return next(quoted, None)


def chain(exception: BaseException) -> list[BaseException]:
    """Return the exception and those that led to it."""
    links: list[BaseException] = []
    link: BaseException | None = exception
    while link is not None and not any(link is seen for seen in links):
        links.append(link)
        link = link.__cause__ or link.__context__
    return links


def _finding(operation: str, summary: str | None, tensors: Sequence[Any], where: str, source: str | None) -> Finding:
    from samestep.virtual.core import labels, naming  # both import torch, which `finding_for` must not

    names = naming.module_tensor_names(tensors, sys._getframe())
    devices = [str(labels.device_of(tensor)) for tensor in tensors]
    details = {
        (device, ", ".join(filter(None, [name, labels.label_of(tensor).origin()]))): None
        for tensor, device, name in zip(tensors, devices, names, strict=True)
    }
    message = summary or f"{operation} got tensors on {' and '.join(dict.fromkeys(devices))}"
    named: dict[str, str] = {}
    for device, name in zip(devices, names, strict=True):
        if name is not None:
            named.setdefault(device, name)
    if named:
        message += "; " + ", ".join(f"{name} is on {device}" for device, name in named.items())
    return Finding("placement", message, where, source, operation, _rank(), details=tuple(details)[:6])


def _rank() -> int | None:
    distributed = sys.modules["torch"].distributed
    return int(distributed.get_rank()) if distributed.is_available() and distributed.is_initialized() else None
