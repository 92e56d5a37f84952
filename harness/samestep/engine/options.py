"""The choices that hold for a whole session."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shutil import which

from samestep.errors import UsageError
from samestep.host.paths import typed_path
from samestep.scenario.names import unknown_name
from samestep.scenario.requirements import normalize_requirement, overlay
from samestep.scenario.vocabulary import DEVICES, LAUNCHERS
from samestep.stacks.files import names_a_file, read_requirements_file
from samestep.stacks.provider import StackChoice


@dataclass(frozen=True)
class Options:
    """The stack, the devices and the launcher of a session. `parse` makes them from the text that a user types."""

    stack: StackChoice = StackChoice()  # noqa: RUF009 - frozen
    devices: str = "auto"
    launcher: str = "warm"
    #: Whether runs that earlier sessions stored may stand in for new ones.
    use_stored: bool = True
    #: Whether checked commands run without a sandbox.
    unconfined: bool = False

    @classmethod
    def parse(
        cls,
        packages: Sequence[str] = (),
        as_of: str | None = None,
        python: str | None = None,
        devices: str = "auto",
        launcher: str = "warm",
        use_stored: bool = True,
        unconfined: bool = False,
    ) -> Options:
        """Take the values of `--with`, `--as-of`, `--python`, `--devices` and `--launcher`."""
        for what, name, names in (("devices", devices, (*DEVICES, "both")), ("launcher", launcher, LAUNCHERS)):
            if name not in names:
                raise UsageError(unknown_name(what, name, names))
        return cls(stack_choice(packages, as_of, python), devices, launcher, use_stored, unconfined)

    def as_arguments(self) -> list[str]:
        """The command-line options that give the same choices."""
        requirements = [*(str(file.path) for file in self.stack.files), *self.stack.loose_packages]
        arguments = [word for requirement in requirements for word in ("--with", requirement)]
        for option, value, default in (
            ("--as-of", self.stack.as_of, None),
            ("--python", self.stack.python, None),
            ("--devices", self.devices, "auto"),
            ("--launcher", self.launcher, "warm"),
        ):
            arguments += [] if value == default else [option, str(value)]
        return [*arguments, "--unconfined"] if self.unconfined else arguments


def stack_choice(
    requirements: Sequence[str], as_of: str | None, python: str | None, option: str = "--with"
) -> StackChoice:
    """The choice that the options make, as a user typed them."""
    requirements = [requirements] if isinstance(requirements, str) else requirements
    if python and (requirements or as_of):
        raise UsageError("--python tests an environment as it is, so it cannot be combined with --with or --as-of")
    packages: tuple[str, ...] = ()
    files = []
    try:
        for text in requirements:
            if names_a_file(text):
                files.append(read_requirements_file(typed_path(text).absolute()))
                packages = overlay(packages, files[-1].packages)
            else:
                packages = overlay(packages, [normalize_requirement(text, Path.cwd())])
    except (ValueError, UsageError) as error:
        raise UsageError(f"{option}: {error}") from None
    try:
        day = datetime.date.fromisoformat(as_of) if as_of else None
    except ValueError:
        raise UsageError(f"--as-of: expected a date written YYYY-MM-DD, not {as_of!r}") from None
    return StackChoice(packages, day, _interpreter(python) if python else None, files=tuple(files))


def sides_to_compare(options: Options, base: Sequence[str], head: Sequence[str]) -> tuple[StackChoice, StackChoice]:
    """The base and the head stack: each side's requirements, laid over the session's own."""
    if options.devices == "both":
        raise UsageError("compare varies the stack; to vary the devices, use `samestep run --devices both`")
    if not base and not head:
        raise UsageError("give --base or --head, or there is nothing to compare")
    own = options.stack
    if own.python and base and head:
        raise UsageError("--python is the side that is left out, so it cannot be combined with both --base and --head")
    base_stack, head_stack = (
        stack_choice(side, None, None, option).over(own.packages, own.as_of, own.files) if side else own
        for option, side in (("--base", base), ("--head", head))
    )
    if base_stack == head_stack:
        raise UsageError("--base and --head are the same stack")
    return base_stack, head_stack


def _interpreter(typed: str) -> Path:
    path = typed_path(typed)
    found = which(path / "bin" / "python") if path.is_dir() else which(path)
    if found is None:
        raise UsageError(f"--python: {typed} is neither a Python interpreter nor an environment's folder")
    return Path(found).absolute()  # not resolved: the link is what ties it to its environment
