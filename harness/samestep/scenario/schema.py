"""The shape of a scenario file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from packaging.requirements import Requirement
from pydantic import AfterValidator, BeforeValidator, Field, create_model, model_validator

from samestep.scenario import vocabulary
from samestep.scenario.settings import Settings
from samestep.scenario.values import Requirements, Section, as_list, as_text, one_of

Text = Annotated[str, BeforeValidator(lambda value: "" if value is None else as_text(value))]

if TYPE_CHECKING:
    Choices = Section
else:
    #: Every setting, as a list of values. A matrix multiplies them; `exclude` and `when` match any of them.
    Choices = create_model(
        "Choices",
        __base__=Section,
        **{
            name: (Annotated[list[field.rebuild_annotation()], Field(min_length=1), BeforeValidator(as_list)], None)
            for name, field in Settings.model_fields.items()
        },
    )


def written(section: Section) -> dict[str, Any]:
    """Return the keys that the file gave, with their values, in the order of the schema."""
    return {name: getattr(section, name) for name in type(section).model_fields if name in section.model_fields_set}


def _version_ranges(requirements: tuple[str, ...]) -> tuple[str, ...]:
    for requirement in requirements:
        if "://" in requirement or not Requirement(requirement).specifier:
            raise ValueError(f"expected a version range such as trl>=0.14,<0.16, not {requirement!r}")
    return requirements


class Expectation(Section):
    """A finding that is known to occur. A case that the expectation covers must show it."""

    check: Annotated[str, BeforeValidator(one_of("check", (*vocabulary.CHECKS, "crash", "timeout")))]
    reason: Annotated[Text, Field(min_length=1)]
    #: A finding's signature, or its first words. Unlike a message, it is the same on real and on virtual devices.
    signature: Text = ""
    match: Text = ""
    when: Choices = Choices()
    versions: Annotated[Requirements, AfterValidator(_version_ranges)] = ()

    @model_validator(mode="before")
    @classmethod
    def _take_check_from_signature(cls, keys: Any) -> Any:
        if not isinstance(keys, dict) or not isinstance(signature := keys.get("signature"), str) or not signature:
            return keys
        check, _, kind = signature.partition(":")
        if not kind:
            raise ValueError(f"expected a signature such as placement:div, not {signature!r}")
        if keys.get("check", check) != check:
            raise ValueError(f"the signature {signature} is not one of the check {keys['check']}")
        return {**keys, "check": check}


class ScenarioFile(Settings):
    """A whole scenario file: its fixed settings, its matrix and its expectations."""

    name: Text = ""
    description: Text = ""
    coverage: Annotated[str, BeforeValidator(one_of("coverage", vocabulary.COVERAGES))] = "full"
    matrix: Choices = Choices()
    exclude: Annotated[tuple[Choices, ...], BeforeValidator(as_list)] = ()
    include: Annotated[tuple[Settings, ...], BeforeValidator(as_list)] = ()
    expect: Annotated[tuple[Expectation, ...], BeforeValidator(as_list)] = ()
