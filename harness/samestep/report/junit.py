"""The JUnit XML that `--junit` writes, with statuses mapped as pytest maps them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from xml.etree import ElementTree

from samestep.engine.results import CaseResult
from samestep.report.text import describe_result, printable
from samestep.scenario.case import Case

_ELEMENTS = {
    "failed": "failure",
    "xpassed": "failure",
    "error": "error",
    "inconclusive": "error",
    "skipped": "skipped",
    "xfailed": "skipped",
}


def properties_of(result: CaseResult) -> list[tuple[str, str]]:
    """The JUnit properties of a case, which the pytest plugin records too."""
    return [
        ("devices", result.devices or ""),
        *result.versions.items(),
        ("checked", ", ".join(result.checked)),
        *(("not_checked", f"{name}: {reason}") for name, reason in result.not_checked.items()),
        *(("changed", sentence) for sentence in result.changed),
    ]


def junit_xml(results: Sequence[CaseResult], rerun: Callable[[Case], str | None], selected: Sequence[Case] = ()) -> str:
    """A case that was `selected` and has no result is an error, so that an unfinished run is never green."""
    finished = {id(result.case) for result in results}
    reason = "the run was cut short before this case had finished"
    results = [
        *results,
        *(CaseResult(case, status="error", reason=reason) for case in selected if id(case) not in finished),
    ]
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="samestep", tests=str(len(results)))
    suite.set("time", f"{sum(result.seconds for result in results):.3f}")
    for attribute, element in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(sum(_ELEMENTS.get(result.status) == element for result in results)))
    for result in results:
        case = ElementTree.SubElement(
            suite, "testcase", classname=result.case.scenario, name=result.case.id, time=f"{result.seconds:.3f}"
        )
        properties = ElementTree.SubElement(case, "properties")
        for name, value in properties_of(result):
            ElementTree.SubElement(properties, "property", name=name, value=value)
        if result.status in _ELEMENTS:
            message = result.findings[0].headline if result.findings and not result.as_expected else result.reason
            outcome = ElementTree.SubElement(case, _ELEMENTS[result.status], type=result.status, message=message or "")
            outcome.text = describe_result(result, rerun(result.case))
    ElementTree.indent(root)
    return printable(ElementTree.tostring(root, encoding="unicode", xml_declaration=False)) + "\n"
