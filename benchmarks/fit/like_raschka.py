"""Pretraining GPT-2 of 124M on one GPU, with the settings of the speed tips in Raschka's LLMs-from-scratch."""

import argparse
import math

import torch
from sizes import STEPS
from torch import Tensor, nn
from torch.nn import functional

DROPOUT, HEAD_SIZE = 0.1, 64


class PlainNorm(nn.LayerNorm):
    def forward(self, hidden: Tensor) -> Tensor:
        centred = hidden - hidden.mean(-1, keepdim=True)
        return self.weight * (centred / (hidden.var(-1, correction=0, keepdim=True) + self.eps).sqrt()) + self.bias


class PlainGelu(nn.Module):
    """The tanh formula operator by operator, which keeps four tensors of the input's size."""

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden / 2 * (((hidden + hidden**3 * 0.044715) * math.sqrt(2 / math.pi)).tanh() + 1)


class PlainAttention(nn.Module):
    """Attention that holds every score, with a stored fp32 mask."""

    def __init__(self, width: int, tokens: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Linear(width, width)
        self.register_buffer("future", torch.ones(tokens, tokens).triu(1))

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (each(hidden).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for each in self.projections)
        scores = (query @ key.mT).masked_fill_(self.future.bool(), -math.inf)
        weights = functional.dropout((scores / math.sqrt(HEAD_SIZE)).softmax(-1), DROPOUT, self.training)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class FlashAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.joined, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        parts = self.joined(hidden).unflatten(-1, (3, -1, HEAD_SIZE)).transpose(1, 3).unbind(2)
        dropout = DROPOUT if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(*parts, dropout_p=dropout, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Residual(nn.Sequential):
    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + functional.dropout(super().forward(hidden), DROPOUT, self.training)


class Embedding(nn.Module):
    def __init__(self, vocabulary: int, width: int, tokens: int) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)

    def forward(self, ids: Tensor) -> Tensor:
        places = torch.arange(ids.shape[1], device=ids.device)
        return functional.dropout(self.words(ids) + self.places(places), DROPOUT, self.training)


def build(vocabulary: int, width: int, layers: int, tokens: int, tuned: bool) -> nn.Module:
    norm = nn.LayerNorm if tuned else PlainNorm
    model = nn.Sequential(Embedding(vocabulary, width, tokens))
    for _ in range(layers):
        model.append(Residual(norm(width), FlashAttention(width) if tuned else PlainAttention(width, tokens)))
        gelu = nn.GELU("tanh") if tuned else PlainGelu()
        model.append(Residual(norm(width), nn.Linear(width, 4 * width), gelu, nn.Linear(4 * width, width)))
    model.extend([norm(width), nn.Linear(width, vocabulary, bias=False)])
    return model.cuda().to(torch.bfloat16 if tuned else torch.float32)


def loss_of(model: nn.Module, rows: Tensor) -> Tensor:
    ids, labels = rows.cuda()
    return functional.cross_entropy(model(ids).flatten(0, 1), labels.flatten())


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tuned", action="store_true", help="bf16, fused AdamW, and torch's own norm, GELU and attention")
parser.add_argument("--toy", action="store_true")
options = parser.parse_args()
vocabulary, width, layers, tokens = (512, 128, 2, 32) if options.toy else (50257, 768, 12, 1024)
model = build(vocabulary, width, layers, tokens, options.tuned)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=options.tuned or None)
for step in range(STEPS):
    rows = torch.randint(vocabulary, (2, 8, tokens))
    optimizer.zero_grad()
    loss = loss_of(model.train(), rows)
    loss.backward()
    optimizer.step()
    if step == 0:
        with torch.no_grad():
            loss_of(model.eval(), rows)
