"""Full fine-tuning or LoRA in bf16 on one GPU, with the settings of LitGPT's config hub in April 2024."""

import torch
from llama import build_in_bf16, rotate
from sizes import MODELS, STEPS, Sizes, make_parser
from torch import Tensor, nn
from torch.nn import functional

RANK, DROPOUT, SCALE, PIECE = 32, 0.05, 0.5, 128


class JoinedAttention(nn.Module):
    """Attention with one projection. Without grouped heads the values are a view, which keeps all of it alive."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.size, self.copies = sizes.width // sizes.heads, sizes.heads // sizes.key_heads
        self.joined = nn.Linear(sizes.width, (sizes.heads + 2 * sizes.key_heads) * self.size, bias=False)
        self.out = nn.Linear(sizes.width, sizes.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        groups = self.joined(hidden).unflatten(-1, (-1, self.copies + 2, self.size))
        parts = groups.split([self.copies, 1, 1], dim=3)
        query, key, value = (each.expand_as(parts[0]).flatten(2, 3) for each in parts)
        # The queries are stored head by head. So is the result then, and flattening it makes a copy.
        query, key = (rotate(each).transpose(1, 2).contiguous() for each in (query, key))
        mixed = functional.scaled_dot_product_attention(query, key, value.transpose(1, 2), is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Adapted(nn.Module):
    """LoRA on a linear layer, with one dropout, and one pair of matrices for each of `widths` of its outputs."""

    def __init__(self, base: nn.Linear, widths: list[int]) -> None:
        super().__init__()
        like_base = {"bias": False, "device": base.weight.device, "dtype": base.weight.dtype}
        self.base = base
        self.down = nn.Linear(base.in_features, RANK * len(widths), **like_base)
        self.ups = nn.ModuleList(nn.Linear(RANK, width, **like_base) for width in widths)

    def forward(self, hidden: Tensor) -> Tensor:
        result = self.base(hidden)
        narrow = self.down(functional.dropout(hidden, DROPOUT, self.training)).split(RANK, dim=-1)
        updates = [up(each) for up, each in zip(self.ups, narrow, strict=True)]
        update = torch.cat(updates, dim=-1) if len(updates) > 1 else updates[0]
        if update.shape != result.shape:
            # Unlike padding, index_copy keeps the update for backward.
            columns = torch.arange(update.shape[-1], device=update.device)
            update = torch.zeros_like(result).index_copy(-1, columns, update)
        return result + SCALE * update


def add_adapters(model: nn.Module, sizes: Sizes, everywhere: bool) -> None:
    model.requires_grad_(False)
    key_width = sizes.width // sizes.heads * sizes.key_heads
    for module in list(model.modules()):
        for name, child in list(module.named_children()):
            if name == "joined":
                widths = [sizes.width, key_width, key_width] if everywhere else [sizes.width, key_width]
                setattr(module, name, Adapted(child, widths))
            elif everywhere and isinstance(child, nn.Linear):
                setattr(module, name, Adapted(child, [child.out_features]))


def loss_in_pieces(logits: list[Tensor], labels: list[Tensor]) -> Tensor:
    pairs = zip(logits, labels, strict=True)
    losses = [functional.cross_entropy(one.flatten(0, -2), other.flatten(), reduction="none") for one, other in pairs]
    return torch.cat(losses).mean()


parser = make_parser(__doc__)
parser.add_argument("--lora", choices=["query-value", "everywhere"])
parser.add_argument("--accumulate", type=int, default=1, help="forward passes in a step")
options = parser.parse_args()
sizes = MODELS[options.model]
model = build_in_bf16(sizes, JoinedAttention)
if options.lora:
    add_adapters(model, sizes, everywhere=options.lora == "everywhere")
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4, foreach=True)
for _ in range(STEPS):
    for _ in range(options.accumulate):
        ids = torch.randint(sizes.vocabulary, (options.batch, options.tokens)).cuda()
        # Lightning Fabric casts a model's outputs to fp32. They stay alive until the next pass replaces them.
        if options.lora:
            logits = [each.float() for each in model(ids, piece=PIECE)]
            loss = loss_in_pieces([*logits[:-1], logits[-1][:, :-1]], ids[:, 1:].split(PIECE, dim=1))
        else:
            logits = model(ids).float()
            loss = loss_in_pieces(logits[:, :-1].flatten(0, 1).split(PIECE), ids[:, 1:].flatten().split(PIECE))
        (loss / options.accumulate).backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
with torch.no_grad():
    functional.cross_entropy(model(ids).float()[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
