"""A copy of samestep that a test may edit."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import samestep


class PackageCopy:
    def __init__(self, folder):
        self.path = folder / "samestep"
        shutil.copytree(Path(samestep.__file__).parent, self.path)

    def replace(self, file, old, new):
        text = (self.path / file).read_text()
        assert old in text
        (self.path / file).write_text(text.replace(old, new, 1))

    def run(self, code, python=sys.executable):
        environment = {**os.environ, "PYTHONPATH": str(self.path.parent)}
        return subprocess.run([python, "-c", code], env=environment, capture_output=True, text=True)
