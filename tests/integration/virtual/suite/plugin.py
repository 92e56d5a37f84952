"""The `conftest.py` of the small suite. Like many, it asks for CUDA as it is imported and has an option of its own."""

import torch

assert torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--own-option", action="store_true")
