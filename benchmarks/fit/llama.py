"""A Llama in plain torch, for the sources that do not use transformers. It keeps for backward what theirs keep."""

import torch
from sizes import Sizes
from torch import Tensor, nn
from torch.nn import functional


def rotate(states: Tensor) -> Tensor:
    """Apply rotary positions in fp32 to states of the shape (rows, tokens, heads, size)."""
    tokens, size = states.shape[1], states.shape[-1]
    speeds = 1e4 ** -torch.linspace(0, 1, size // 2, device=states.device)
    angles = torch.arange(tokens, device=states.device)[:, None, None] * speeds
    pairs = torch.view_as_complex(states.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2).to(states.dtype)


class Norm(nn.Module):
    """An unfused RMS norm, which keeps an fp32 copy of its input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, hidden: Tensor) -> Tensor:
        exact = hidden.float()
        return self.weight * (exact * (exact.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(hidden.dtype)


class Attention(nn.Module):
    """Causal attention with three projections. Keys and values are copied out to one head for each query head."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.size, self.copies = sizes.width // sizes.heads, sizes.heads // sizes.key_heads
        self.query = nn.Linear(sizes.width, sizes.width, bias=False)
        self.key = nn.Linear(sizes.width, sizes.key_heads * self.size, bias=False)
        self.value = nn.Linear(sizes.width, sizes.key_heads * self.size, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = (each(hidden).unflatten(-1, (-1, self.size)) for each in (self.query, self.key, self.value))
        query, key = rotate(query), rotate(key)
        key, value = (each.repeat_interleave(self.copies, dim=2) for each in (key, value))
        by_head = (each.transpose(1, 2) for each in (query, key, value))
        return self.out(functional.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, sizes: Sizes, attention: type[nn.Module]) -> None:
        super().__init__()
        self.first_norm, self.attention, self.second_norm = Norm(sizes.width), attention(sizes), Norm(sizes.width)
        self.gate = nn.Linear(sizes.width, sizes.inner, bias=False)
        self.up = nn.Linear(sizes.width, sizes.inner, bias=False)
        self.down = nn.Linear(sizes.inner, sizes.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.first_norm(hidden))
        normed = self.second_norm(hidden)
        return hidden + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, sizes: Sizes, attention: type[nn.Module] = Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.width)
        self.layers = nn.Sequential(*(Layer(sizes, attention) for _ in range(sizes.layers)))
        self.norm = Norm(sizes.width)
        self.head = nn.Linear(sizes.width, sizes.vocabulary, bias=False, device="meta" if sizes.tied else None)
        if sizes.tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids: Tensor, piece: int | None = None) -> Tensor | list[Tensor]:
        """Return the logits, or with `piece` a list of the logits of so many tokens each."""
        hidden = self.norm(self.layers(self.embedding(ids)))
        return [self.head(each) for each in hidden.split(piece, dim=1)] if piece else self.head(hidden)


def build_in_bf16(sizes: Sizes, attention: type[nn.Module] = Attention) -> Llama:
    """Build the model on the GPU, without ever holding it in fp32."""
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model = Llama(sizes, attention)
    torch.set_default_dtype(torch.float32)
    return model
