"""Loads every architecture of an Auto class from a folder without weights, and writes outcomes.json.

survey.py FOLDER AUTO_CLASS [MODEL_TYPE...]
"""

import json
import shutil
import sys
from pathlib import Path

from samestep.worker.shrink import diversions as shrinking

folder = Path(sys.argv[1])
shrinking.install(folder / "tiny")
shrinking.guard_memory(2**31)

import torch  # noqa: E402
import transformers  # noqa: E402

auto_class = getattr(transformers, sys.argv[2])
#: The default configs of these build no working model at any size. Published ones have these fields.
COMPLETIONS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 8},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 128, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "xmod": {"default_language": "en_XX"},
}


def train(model_type):
    transformers.AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {})).save_pretrained(
        folder / model_type
    )
    model, loading = auto_class.from_pretrained(folder / model_type, output_loading_info=True)
    assert not loading["missing_keys"], f"missing: {sorted(loading['missing_keys'])[:3]}"
    tokens = torch.arange(3, 27).reshape(2, 12)
    loss = model.train()(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens).loss
    loss.backward()
    norm = sum(parameter.grad.norm() for parameter in model.parameters() if parameter.grad is not None)
    assert loss.isfinite() and norm.isfinite() and norm > 0, f"loss {loss}, gradient {norm}"
    return model.num_parameters()


outcomes = {}
for model_type in sys.argv[3:] or auto_class._model_mapping._model_mapping:
    try:
        outcomes[model_type] = train(model_type)
    except Exception as error:
        outcomes[model_type] = f"{type(error).__name__}: {error}"
    shutil.rmtree(folder / "tiny", ignore_errors=True)
(folder / "outcomes.json").write_text(json.dumps(outcomes))
