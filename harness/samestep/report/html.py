"""The page that `--html` writes: one file that needs nothing else."""

from __future__ import annotations

from typing import Any

import jinja2

from samestep.report.markdown import markdown_page


def html_page(report: dict[str, Any]) -> str:
    page = '<!doctype html><html lang="en"><meta charset="utf-8"><title>samestep</title><pre>{{ text }}</pre></html>\n'
    return jinja2.Template(page, autoescape=True).render(text=markdown_page(report))
