"""Trying a shrunk model in plain torch, so that a fault of the shrinking is never blamed on a library."""

from __future__ import annotations

import contextlib
import inspect
import logging
import random
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy
import torch

from samestep.worker.compat import loading_api


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Set aside what the script and its libraries have set up, and leave no trace in the random generators."""
    modules = torch.nn.modules.module
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(logging.disable, logging.root.manager.disable)
        stack.enter_context(loading_api.without_zero3())
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(mock.patch.object(torch.distributed, "is_initialized", lambda: False))
        for name, hooks in list(vars(modules).items()):
            if name.startswith("_global_") and name.endswith("_hooks"):
                stack.enter_context(mock.patch.dict(hooks, clear=True))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.device("cpu"))
        torch.default_generator.manual_seed(0)
        torch.set_default_dtype(torch.float32)
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        yield


def try_model(model: Any) -> None:
    """Take a forward and a backward pass over a few tokens. Whatever goes wrong is raised."""
    accepted = inspect.signature(model.forward).parameters
    if model.main_input_name != "input_ids":
        return
    tokens = torch.arange(3, 11).reshape(1, 8)
    inputs = {"input_ids": tokens}
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens
    output = model.train()(**inputs)[0]
    torch.autograd.grad(output.square().mean(), [p for p in model.parameters() if p.requires_grad], allow_unused=True)
