"""Full fine-tuning in bf16 on one GPU with no memory savings, with the settings of torchtune's packed baseline."""

import torch
from llama import build_in_bf16
from sizes import MODELS, STEPS, make_parser
from torch.nn import functional

options = make_parser(__doc__).parse_args()
sizes = MODELS[options.model]
model = build_in_bf16(sizes)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
for _ in range(STEPS):
    ids, labels = torch.randint(sizes.vocabulary, (2, options.batch, options.tokens)).cuda()
    # The logits have no name, so that they are freed before backward.
    functional.cross_entropy(model(ids).float().flatten(0, 1), labels.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()
