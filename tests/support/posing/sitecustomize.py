"""On PYTHONPATH, this makes virtual devices pose as the real GPUs that POSING_GPUS counts.

They raise CUDA's own errors and nothing more, so samestep learns no more from them than from a real GPU.
"""

import dataclasses
import importlib.util
import os
import sys


def raise_it(error, *facts, **more):
    try:
        raise error
    finally:
        error.__context__ = None  # how virtual devices came to it


def pose_in_ranks(devices):
    prepare = devices.prepare

    def prepare_posing(layout):
        if layout.devices == "cuda" and (count := int(os.environ["POSING_GPUS"])):
            from samestep import virtual
            from samestep.virtual.core import violations

            violations.report = raise_it
            raise_it.__code__ = raise_it.__code__.replace(co_filename=violations.__file__)  # no line of the program
            virtual.install(count)
            if "samestep.worker.server" in sys.orig_argv:
                os.register_at_fork(after_in_child=lambda: virtual.set_device_count(count))
        prepare(layout)

    devices.prepare = prepare_posing


def import_before_forking(preload):
    """Posing GPUs survive a fork, so a long scenario need not import the libraries in every rank."""
    for_stack, for_job = preload.preload_stack, preload.preload_for

    def as_if_virtual(job):
        for_job(dataclasses.replace(job, layout=dataclasses.replace(job.layout, devices="virtual")))

    preload.preload_stack, preload.preload_for = lambda devices: for_stack("virtual"), as_if_virtual


def keep_cpu_builds(provider):
    """The stacks that are built for virtual devices serve for the posing ones too."""
    get = provider.StackProvider._built
    provider.StackProvider._built = lambda self, choice, needs, cuda, *rest: get(self, choice, needs, False, *rest)
    provider.Stack.has_cuda_torch = True


if importlib.util.find_spec("samestep"):
    from samestep.virtual.core import patching

    patching.after_import("samestep.worker.devices", pose_in_ranks)
    patching.after_import("samestep.stacks.provider", keep_cpu_builds)
    if os.environ.get("POSING_PRELOADS"):
        patching.after_import("samestep.worker.preload", import_before_forking)
