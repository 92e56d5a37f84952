"""Sound training with meshes, forms of data and further architectures: `python benchmarks/false_alarms.py [PART...]`.

Any finding is a false alarm. The parts `pairs-1` and `pairs-2` each cover all the settings pairwise, with other cases.
The part `product` multiplies out those that decide how rows and tokens are counted.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.scenario.case import Case
from samestep.scenario.load import load_scenario

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
TEXT = ["rows", "stream", "chat"]
MATRIX: dict[str, list[Any]] = {
    "trainer": ["causal_lm", "sft"],
    "parallelism": ["ddp", "fsdp1", "fsdp2", "zero2", "zero3", "dp", "hsdp", "tp", "fsdp2-tp", "cp", "sp"],
    "adapter": ["none", "lora", "dora"],
    "model": ["llama", "qwen3", "qwen3_moe", "qwen2_5_vl"],
    "attention": ["auto", "eager", "flash_attention_2"],
    "data": ["rows", "stream", "chat", "images"],
    "rows": [None, 21],
    "width": [64, 96],
    "grad_accum": [1, 2],
    "trainer_args": [{}, EVALUATING],
}
PRODUCT = {
    "trainer": MATRIX["trainer"],
    "model": ["llama", "qwen3_moe"],
    "data": TEXT,
    "rows": MATRIX["rows"],
    "grad_accum": MATRIX["grad_accum"],
    "parallelism": ["ddp", "fsdp1", "fsdp2", "zero1", "zero2", "zero3", "dp", "tp", "cp", "sp"],
}
#: Training that is not sound. scenarios/upstream.yaml has a case of each, with its cause.
UPSTREAM_BUGS = [
    {"trainer": "sft", "parallelism": "dp"},
    {"parallelism": "dp", "attention": "flash_attention_2"},
    {"parallelism": "dp", "data": "images"},
    {"parallelism": "dp", "trainer_args": EVALUATING},
    {"parallelism": ["fsdp1", "tp", "fsdp2-tp"], "adapter": "dora"},
    {"parallelism": "fsdp2-tp", "adapter": "lora"},
    {"trainer": "causal_lm", "parallelism": "tp", "trainer_args": EVALUATING},
    {"parallelism": "fsdp2-tp", "trainer_args": EVALUATING},
    {"parallelism": ["cp", "sp"], "model": "qwen2_5_vl"},
    {"parallelism": "sp", "grad_accum": 2},
    {"trainer": "sft", "parallelism": ["fsdp2", "hsdp"], "model": "qwen2_5_vl", "adapter": "none"},
    {"trainer": "sft", "parallelism": "ddp", "model": "qwen2_5_vl", "adapter": "none", "data": TEXT},
    {"parallelism": ["tp", "fsdp2-tp"], "adapter": "none", "model": ["qwen3", "qwen3_moe"], "grad_accum": 2},
]
IMPOSSIBLE = [{"data": "images", "model": ["llama", "qwen3", "qwen3_moe"]}]


def pairs(seed: int) -> dict[str, Any]:
    shuffled = {name: random.Random(f"{seed} {name}").sample(values, len(values)) for name, values in MATRIX.items()}
    return {"coverage": "pairwise", "matrix": shuffled, "seed": seed}


PARTS = {"pairs-1": pairs(1), "pairs-2": pairs(2), "product": {"matrix": PRODUCT}}


def cases_of(part: str, folder: Path) -> list[Case]:
    file = folder / f"{part}.yaml"
    file.write_text(json.dumps({**PARTS[part], "exclude": UPSTREAM_BUGS + IMPOSSIBLE, "steps": 2}))
    return load_scenario(file)


def show(index: int, result: CaseResult) -> None:
    reason = f"{result.findings[0].headline}; see {result.logs}" if result.findings else result.reason
    print(f"{result.status} {result.case.id} {result.seconds:.0f} s {reason or ''}", flush=True)


def main(parts: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        cases = [case for part in parts for case in cases_of(part, Path(folder))]
        results = session.run_cases(cases, on_result=show)
    statuses = Counter(result.status for result in results)
    compared = sum("parity" in result.checked for result in results)
    print(f"{len(cases)} cases, {compared} with parity checked: {dict(statuses)}")
    print(f"{sum(bool(result.findings) for result in results)} with a finding, {statuses['inconclusive']} inconclusive")
    return int(statuses["passed"] + statuses["inconclusive"] < len(cases))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(PARTS)))
