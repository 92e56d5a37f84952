"""The check `fit` against published peaks of GPU memory: `python benchmarks/fit.py [NAME...]`.

Each job of `fit.yaml` runs at full size through the command line, one at a time. All were published as fitting, so the
exit status is 1 if one is said not to fit or is not measured. An error beyond its tolerance is only marked.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

SCRIPTS = Path(__file__).resolve().with_suffix("")
TOLERANCES = {"allocated": 0.05, "reserved": 0.15}


def check(job: dict[str, Any]) -> dict[str, Any]:
    """Return the job's case from the JSON report."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        options = [f"--gpus={job['gpus']}", f"--gpu-memory={job['gpu_memory']}", "--checks=fit", f"--json={report}"]
        pins = [f"--with={each}" for each in job.get("with", [])]
        words = [sys.executable, "-m", "samestep", "check", *options, *pins, "--", *shlex.split(job["command"])]
        subprocess.run(words, cwd=SCRIPTS, env=os.environ | job["env"], stdout=sys.stderr)
        cases = json.loads(report.read_text())["cases"] if report.exists() else []
    return cases[0] if cases else {"status": "error", "findings": []}


def peak(case: dict[str, Any], job: dict[str, Any], quantity: str) -> float | None:
    """Return our peak in GiB over the phases and ranks that the published figure covers, if any was measured."""
    phases = case["fit"]["phases"] if case.get("fit") else []
    covered = [phase[f"{quantity}_bytes"] for phase in phases if phase["name"] in job["phases"]]
    peaks = [ranks[job["rank"]] if "rank" in job else max(ranks) for ranks in covered]
    return max(peaks) / 2**30 if peaks else None


def main(names: list[str]) -> int:
    jobs = YAML(typ="safe").load(SCRIPTS.with_suffix(".yaml"))
    if unknown := [name for name in names if name not in jobs]:
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(jobs)}.")
    print("| Job | GPUs | Peak | Published, GiB | Ours, GiB | Error | Verdict |\n|---|---|---|---|---|---|---|")
    failed = False
    for name in names or jobs:
        job = jobs[name]
        case = check(job)
        verdict = " ".join([case["status"], *(f"`{finding['signature']}`" for finding in case["findings"])])
        failed |= bool(case["findings"])
        for quantity, published in job["published"].items():
            ours = peak(case, job, quantity)
            if ours is None:
                failed, measured = True, ["not measured", ""]
            else:
                error, tolerance = ours / published - 1, TOLERANCES[quantity]
                mark = f", beyond {tolerance:.0%}" if abs(error) > tolerance else ""
                measured = [f"{ours:.2f}", f"{error:+.1%}{mark}"]
            cells = [name, f"{job['gpus']} x {job['gpu']}", quantity, f"{published:.2f}", *measured, verdict]
            print("|", " | ".join(cells), "|", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
