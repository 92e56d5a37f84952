"""Reasons not to run a job that are no fault of the libraries under test."""


class Unsupported(Exception):
    """This stack has no way to run the job. The case is skipped."""


class Misconfigured(Exception):
    """The job's own settings are wrong. The case is an error, and the call a wrong one."""
