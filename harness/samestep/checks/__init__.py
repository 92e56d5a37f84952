"""Checks: each module that `scenario.vocabulary.CHECKS` names has one function from what was observed to findings."""
