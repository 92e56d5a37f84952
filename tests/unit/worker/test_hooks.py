"""Hooks on the functions of libraries."""

import types

import pytest

from samestep.worker import hooks
from samestep.worker.refusals import Unsupported


def test_a_hook_whose_target_is_gone_fails_loudly():
    library = types.ModuleType("library")
    with pytest.raises(Unsupported, match=r"library\.save, which this release"):
        hooks.around(library, "save", print)
    hooks.around(library, "save", print, if_present=True)
    assert not hasattr(library, "save")


def test_a_hook_reaches_a_module_that_imported_the_function_before():
    library, user = types.ModuleType("library"), types.ModuleType("user")
    library.save = user.store = lambda value: value
    hooks.note_imported_functions([user])
    for factor in (2, 3):
        hooks.around(library, "save", lambda original, value, factor=factor: factor * original(value))
    assert (library.save(1), user.store(1)) == (6, 6)
