"""Loads models of diffusers from their configs alone, and takes a step with each. It takes a folder with a pipeline."""

import sys
from pathlib import Path

from samestep.worker.shrink import diversions

diversions.install(Path("tiny"))

import diffusers  # noqa: E402
import torch  # noqa: E402

# These come first, since a model that is built after a text encoder takes that encoder's tiny width.
time = torch.ones(1)
images, tokens = torch.zeros(1, 16, 8, 8), lambda width: torch.zeros(1, 4, width)
CALLS = {
    "FluxTransformer2DModel": (
        tokens(64),
        tokens(4096),
        torch.zeros(1, 768),
        time,
        torch.zeros(4, 3),
        torch.zeros(4, 3),
    ),
    "SD3Transformer2DModel": (images, tokens(4096), torch.zeros(1, 2048), time),
    "WanTransformer3DModel": (images[:, :, None], time, tokens(4096)),
    "DiTTransformer2DModel": (images[:, :4], time, time.long()),
    "UNet2DModel": (images[:, :3], time),
}
for name, arguments in CALLS.items():
    model = getattr(diffusers, name)()
    assert model.num_parameters() < 50_000_000, name
    model(*arguments).sample.sum().backward()

pipeline = diffusers.DiffusionPipeline.from_pretrained(sys.argv[1], variant="fp16").to("cuda")
assert pipeline("a cat", height=64, width=64, num_inference_steps=2, output_type="pt").images.isfinite().all()
pipeline.save_pretrained("saved")
again = diffusers.UNet2DConditionModel.from_pretrained("saved", subfolder="unet")
assert torch.equal(again.conv_in.weight, pipeline.unet.conv_in.weight.cpu())
