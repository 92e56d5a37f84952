"""Stands in for Slurm's commands: `toy_slurm.py STATE_FOLDER COMMAND ARGUMENT...`. It runs submitit's own scripts."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

state, command, arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
JOB = "7"

if command == "sbatch":
    script = Path(arguments[0]).read_text()
    (state / "script").write_text(script)
    if "--partition=missing" in script:
        sys.exit("sbatch: error: invalid partition specified: missing")
    array = re.search(r"--array=0-(\d+)", script)
    for task in range(int(array[1]) + 1) if array else [None]:
        name = f"{JOB}_{task}" if array else JOB
        variables = {"SLURM_ARRAY_JOB_ID": JOB, "SLURM_ARRAY_TASK_ID": str(task)} if array else {}
        (state / f"{name}.queued").touch()
        job = subprocess.Popen(
            ["sh", "-c", 'bash "$1/script"; rm "$1/$2.queued"', "job", state, name],
            env={**os.environ, **variables, "SLURM_JOB_ID": JOB, "TOY_JOB": name},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        (state / f"{name}.pid").write_text(str(job.pid))
    print(f"Submitted batch job {JOB}")
elif command == "srun":
    name = os.environ["TOY_JOB"]
    log = re.sub("%A_%a|%j", name, arguments[arguments.index("--output") + 1]).replace("%t", "0")
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    if name == os.environ.get("TOY_DYING_JOB"):
        sys.exit("slurmstepd: error: Detected 1 oom-kill event")
    if os.environ.get("TOY_PENDING"):
        signal.pause()
    program = arguments[arguments.index("-u") - 1 :]
    os.execv(program[0], program)
elif command == "squeue":
    print("\n".join(file.stem for file in state.glob("*.queued")))
elif command == "scancel":
    (state / "cancelled").write_text(" ".join(arguments))
    for file in state.glob("*.queued"):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(file.with_suffix(".pid").read_text()), signal.SIGTERM)
