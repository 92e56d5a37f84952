"""The sizes of the Llama models that the published runs trained, and the options that every Llama script takes."""

import argparse
from typing import NamedTuple


class Sizes(NamedTuple):
    vocabulary: int
    width: int
    inner: int
    layers: int
    heads: int
    key_heads: int
    tied: bool = False


MODELS = {
    "toy": Sizes(512, 128, 256, 2, 4, 2),
    "tinyllama-1.1b": Sizes(32000, 2048, 5632, 22, 32, 4),
    "llama-2-7b": Sizes(32000, 4096, 11008, 32, 32, 32),
    "llama-3-8b": Sizes(128256, 4096, 14336, 32, 32, 8),
    "llama-3.2-3b": Sizes(128256, 3072, 8192, 28, 24, 8, tied=True),
}
#: The second step is the first with optimizer state, and the third shows whether the allocator's cache has settled.
STEPS = 3


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=MODELS, required=True)
    parser.add_argument("--batch", type=int, required=True, help="rows in one forward pass on one GPU")
    parser.add_argument("--tokens", type=int, required=True, help="tokens in a row")
    return parser
