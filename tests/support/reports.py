"""Reports of made-up results, written by the same code as real ones."""

import json
import types

import pytest

from samestep.checks.run import Curves
from samestep.engine.results import CaseResult
from samestep.records.finding import Finding
from samestep.records.layout import MODES
from samestep.report.json_report import case_entry, finding_entry, to_json
from samestep.report.search import probe_entry
from samestep.scenario.case import Case, case_id
from samestep.scenario.settings import Settings
from samestep.scenario.vocabulary import TRAINERS
from samestep.search.probe import Probe

VERSIONS = {"torch": "2.13.0+cpu", "transformers": "4.46.3", "trl": "0.12.1", "accelerate": "1.1.1"}
MISPLACED = Finding(
    "placement",
    "div got tensors on cuda:1 and cuda:0",
    "transformers/loss/loss_utils.py:28",
    "loss = loss / num_items_in_batch",
    kind="div",
    rank=0,
    step=1,
    details=(("cuda:1", "made at transformers/loss/loss_utils.py:26"), ("cuda:0", "made at trainer.py:5056")),
)
DOUBLED = Finding(
    "parity", "gradient norm is 2.4, and 1.2 in one process", kind="gradient norm", numbers={"gap": float("nan")}
)
HEALTHY = Curves([5.54, 5.41, 5.33], [1.2, 1.1, 1.15])
MODULES = ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head")


def case(trainer="sft", parallelism="ddp", status="passed", *, settings=None, **keys):
    """`keys` replace those of the entry."""
    chosen = Settings(trainer=trainer, parallelism=parallelism, **settings or {}).with_implications()
    made = Case(case_id(chosen, settings or ()), chosen, "sharded")
    ran = {"devices": "virtual", "versions": VERSIONS, "curves": HEALTHY, "reference_curves": HEALTHY, "seconds": 1.4}
    outcome = {
        "passed": ran,
        "failed": {**ran, "findings": [MISPLACED]},
        "xfailed": {**ran, "findings": [MISPLACED], "reason": "a known bug"},
        "xpassed": {**ran, "reason": "an expected finding did not show"},
        "skipped": {"reason": "it needs at least 2 GPUs"},
        "error": {"reason": "the stack does not install"},
    }[status]
    modules = [{"policy": dict.fromkeys(MODULES, f"cuda:{rank}")} for rank in range(chosen.ranks)]
    added = {"modules": modules if "devices" in outcome else [], "rerun": f"samestep run sharded.yaml -k {made.id}"}
    return {**case_entry(CaseResult(made, status=status, **outcome)), **added, **keys}


def report(**keys):
    return json.loads(to_json(**keys))


def run(*cases, **keys):
    return report(cases=cases, **keys)


def mixed_run():
    split = dict(zip(MODULES, ["cuda:0", "cuda:0", "cuda:1", "cpu+cuda:1", "cuda:1"], strict=True))
    return run(
        case("sft", "single", cached=True),
        case("sft", "ddp", devices="cuda", notes=["the ranks shared one GPU"]),
        case(
            "sft",
            "zero3",
            "failed",
            findings=[finding_entry(DOUBLED)],
            curves={"loss": [5.54, 5.2, float("nan")], "gradient_norm": [2.4, 2.1, 2.2]},
        ),
        case("dpo", "single", "skipped"),
        case("dpo", "ddp", "xfailed"),
        case("dpo", "zero3", "error"),
        case(
            "dpo",
            "device_map",
            "failed",
            settings={"grad_accum": 2, "trainer_args": {"beta": 0.2}},
            modules=[{"policy": split, "reference": dict.fromkeys(MODULES, "cpu")}],
            curves=None,
        ),
    )


def large_run(count=500):
    points = [(trainer, mode, seed) for seed in range(count) for trainer in TRAINERS for mode in MODES][:count]
    statuses = {3: "failed", 11: "skipped", 17: "xfailed"}
    return run(
        *(
            case(trainer, mode, statuses.get(number % 23, "passed"), settings={"seed": seed})
            for number, (trainer, mode, seed) in enumerate(points)
        )
    )


def probes(verdicts):
    why = {"good": {}, "bad": {"finding": MISPLACED, "case": "sft-ddp"}, "unknown": {"reason": "it does not install"}}
    return [probe_entry(Probe(name, verdict, packages=VERSIONS, **why[verdict])) for name, verdict in verdicts.items()]


def bisect(verdicts=None, **keys):
    found = {
        "package": "transformers",
        "unit": "release",
        "last_good": "4.46.1",
        "first_bad": "4.46.2",
        "is_fix": False,
        "unknown_between": [],
        "blamed": [],
        "changed": {"transformers": ("4.46.1", "4.46.2"), "tokenizers": ("0.20.1", "0.20.3")},
        "finding": finding_entry(MISPLACED),
    }
    made = verdicts or {"4.9.2": "good", "4.46.3": "bad", "4.46.0": "unknown", "4.46.1": "good", "4.46.2": "bad"}
    return report(**found | keys, probes=probes(made))


def scan(verdicts=None, **keys):
    made = verdicts or {"4.46.0": "unknown", "4.46.1": "good", "4.46.2": "bad", "4.46.3": "bad", "4.47.0": "good"}
    found = {"package": "transformers", "requirement": "transformers!=4.46.2,!=4.46.3", "makes_no_difference": False}
    return report(**found | keys, probes=probes(made))


def reports_saying(text):
    """One of each kind, with `text` wherever a user's words can appear."""
    finding = finding_entry(Finding(text, text, text, text, text, details=((text, text),)))
    spoken = dict.fromkeys(("id", "scenario", "file", "reason", "logs", "rerun"), text) | {
        "findings": [finding],
        "notes": [text],
        "devices": text,
        "versions": {text: text},
        "modules": [{text: {text: text}}],
        "settings": {"trainer": text, "parallelism": text, "params": {text: text}},
        "comparison": {"changed_packages": {text: [text, text]}, "largest_gaps": {text: 1.0}},
    }
    cases = [case(status=status) | spoken for status in ("failed", "xfailed", "passed")]
    probe = {"version": text, "verdict": "bad", "reason": text, "case": text, "finding": finding}
    search = {"package": text, "probes": [probe | {"versions": {text: text}}, probe | {"verdict": "good"}]}
    ends = {"last_good": text, "first_bad": text, "blamed": [text], "changed": {text: [text, text]}}
    return [
        run(*cases, failures=[{"file": text, "finding": finding}]),
        report(**search, requirement=text),
        report(**search, **ends, unit=text, finding=finding),
    ]


@pytest.fixture(scope="session")
def made():
    builders = (case, report, run, mixed_run, large_run, probes, bisect, scan, reports_saying)
    return types.SimpleNamespace(**{builder.__name__: builder for builder in builders})
