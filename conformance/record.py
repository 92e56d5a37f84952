"""Evaluates the cases of a conformance file on whatever `cuda` is here, and writes the file again with the outcomes.

    python record.py recorded.json out.json                                  # `cases`, in one process
    torchrun --nproc-per-node 2 record.py recorded.json out.json --nccl      # `nccl` cases of that world size

A new case needs only `name`, `group` (or `world_size`) and `expr`. Nothing but torch and numpy is imported.
"""

import argparse
import importlib
import json
import os
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

QUESTION = ("world_size", "name", "group", "expr")


def describe(value):
    if isinstance(value, torch.Tensor):
        return {"device": str(value.device), "dtype": str(value.dtype).removeprefix("torch."), "shape": [*value.shape]}
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    return {"type": type(value).__name__, "repr": repr(value)}


def record(case, prelude, signatures):
    namespace = {}
    exec(prelude, namespace)
    entry = {key: case[key] for key in QUESTION if key in case}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            entry.update(outcome="ok", result=describe(eval(case["expr"], namespace)))
        except Exception as error:
            entry.update(outcome="error", error_type=type(error).__name__, message=str(error).partition("\n")[0])
            if signatures:
                entry["signature"] = (
                    importlib.import_module("samestep.worker.failures").describe_failure(error).signature
                )
    if caught:
        entry["warnings"] = sorted({str(warning.message) for warning in caught})
    return entry


def record_nccl(document, signatures):
    # Every rank uses cuda:0, so that one GPU is enough. NCCL allows that between what it takes for different hosts.
    os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    dist.init_process_group("nccl")
    prelude = document["meta"]["prelude"] + document["nccl_meta"]["extra_prelude"]
    size = dist.get_world_size()
    document["nccl"] = [
        record(case, prelude, signatures) if case["world_size"] == size else case for case in document["nccl"]
    ]
    dist.barrier()
    dist.destroy_process_group()


def as_text(document):
    """One case a line, so that a new recording gives a readable diff."""

    def section(value):
        if isinstance(value, list):
            return "[\n" + ",\n".join(f"  {json.dumps(case)}" for case in value) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {section(value)}" for key, value in document.items()) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--nccl", action="store_true", help="record the NCCL cases; start it with torchrun")
    parser.add_argument("--signatures", action="store_true", help="add each error's signature; needs `samestep exec`")
    arguments = parser.parse_args()
    document = json.loads(arguments.cases.read_text())
    meta = document["meta"]
    if torch.cuda.device_count() != meta["device_count"]:
        parser.error(
            f"these cases assume {meta['device_count']} GPU(s), and {torch.cuda.device_count()} are visible; "
            "set CUDA_VISIBLE_DEVICES"
        )
    if arguments.nccl and "RANK" not in os.environ:
        parser.error("--nccl needs a launcher such as torchrun")
    if arguments.nccl:
        record_nccl(document, arguments.signatures)
    else:
        document["cases"] = [record(case, meta["prelude"], arguments.signatures) for case in document["cases"]]
    meta.update(torch=torch.__version__, gpu=torch.cuda.get_device_name(), cuda=torch.version.cuda)
    if os.environ.get("RANK", "0") == "0":
        arguments.output.write_text(as_text(document))


if __name__ == "__main__":
    main()
