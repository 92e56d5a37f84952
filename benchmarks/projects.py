"""Other projects' own training commands through `check`: `python benchmarks/projects.py [NAME...]`.

Each command of `projects.yaml` runs unedited on two GPUs, with paths of a made-up cluster. Scripts that a project
does not package are read from a clone of it. The time includes no build of a stack that is already in the cache.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from ruamel.yaml import YAML

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support import cluster, large_model  # noqa: E402

QUIET = {"AXOLOTL_DO_NOT_TRACK": "1", "DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", **large_model.OFFLINE}


def copy_source(source: dict, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as clone:
        address = f"https://github.com/{source['repository']}"
        subprocess.run(["git", "clone", "-q", "--bare", "--depth=1", "-b", source["tag"], address, clone], check=True)
        for file in source["files"]:
            (folder / Path(file).name).write_bytes(
                subprocess.check_output(["git", "-C", clone, "show", f"HEAD:{file}"])
            )


def check(project: dict, folder: Path) -> dict:
    cluster.write(folder)
    if "source" in project:
        copy_source(project["source"], folder)
    options = [*(f"--with={each}" for each in project["with"]), "--map=/models=models", "--map=/data=data"]
    command = shlex.split(project["command"].replace("{examples}", str(ROOT / "examples/scripts")))
    words = [sys.executable, "-m", "samestep", "check", "--gpus=2", "--json=report.json", *options, "--", *command]
    done = subprocess.run(words, cwd=folder, env=os.environ | QUIET, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    sys.stderr.buffer.write(done.stdout)
    return json.loads((folder / "report.json").read_text())["cases"][0]


def main(names: list[str]) -> None:
    projects = YAML(typ="safe").load(Path(__file__).with_suffix(".yaml"))
    print("| Command | Release | Attempts | Seconds | Verdict | Parity | Reached |\n|---|---|---|---|---|---|---|")
    for name in names or projects:
        project = projects[name]
        with tempfile.TemporaryDirectory() as folder:
            case = check(project, Path(folder))
        package = project["with"][0]
        verdict = " ".join([case["status"], *(f"`{finding['signature']}`" for finding in case["findings"])])
        parity = "compared" if "parity" in case["checked"] else "not compared"
        cells = [name, case["versions"].get(package), project.get("attempts"), round(case["seconds"]), verdict, parity]
        print("|", " | ".join(map(str, [*cells, ", ".join(case["reached"])])), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
