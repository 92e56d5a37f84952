"""Trains every architecture of the default stack under DDP: `python benchmarks/architectures.py [MODEL_TYPE...]`.

It prints each one that does not pass with parity checked, with the reason. Vision-language ones are given images.
A `parity` finding counts as checked, so each must be traced; docs/upstream.md has the causes.
"""

import json
import subprocess
import sys
from pathlib import Path

from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.scenario.load import make_case
from samestep.stacks.provider import StackChoice
from samestep.stacks.recipe import DEFAULT

LIST = """
import json
from transformers.models.auto import modeling_auto as auto
print(json.dumps([list(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), list(auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)]))
"""


def passes(result: CaseResult) -> bool:
    return result.status == "passed" and "parity" in result.checked


def show(index: int, result: CaseResult) -> None:
    if not passes(result):
        reason = result.findings[0].headline if result.findings else result.reason
        print(f"{result.case.settings.model}: {result.status}: {reason}", flush=True)


def main(chosen: list[str]) -> None:
    with Session() as session:
        python = session.stacks.get(StackChoice(DEFAULT.packages)).python
        causal, visual = json.loads(subprocess.check_output([python, "-c", LIST]))
        for kind, names, data in (("causal", causal, "rows"), ("vision-language", visual, "images")):
            settings = {"trainer": "causal_lm", "parallelism": "ddp", "steps": 1, "batch_size": 4, "data": data}
            cases = [make_case({**settings, "model": name}, Path()) for name in names if name in (chosen or names)]
            results = session.run_cases(cases, on_result=show)
            checked, passed = sum("parity" in each.checked for each in results), sum(map(passes, results))
            print(f"{checked} of {len(cases)} {kind} architectures train with parity checked, and {passed} pass")


if __name__ == "__main__":
    main(sys.argv[1:])
