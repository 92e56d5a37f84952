"""transformers 5.27.1: in HunYuan-VL, a row's positions depend on the rows before it. Runs on the CPU.

`get_rope_index` does not restart its count of images for each row.

    python image_positions.py
"""

import torch
from transformers import HunYuanVLConfig, HunYuanVLModel

sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 1, 1]}
text = {**sizes, "vocab_size": 64, "head_dim": 8, "rope_parameters": rope}
vision = {**sizes, "out_hidden_size": 32, "text_hidden_size": 32, "max_image_size": 64}
model = HunYuanVLModel(HunYuanVLConfig(text_config=text, vision_config=vision, image_token_id=9))

ids = torch.tensor([[5, 9, 9, 9, 9, 6]])  # A word, an image of 2 by 2 patches with its markers, and a word
grid = torch.tensor([[1, 2, 2]])


def image_axis_of_last_row(copies):
    batch = ids.repeat(copies, 1)
    positions, _ = model.get_rope_index(batch, (batch == 9).int(), grid.repeat(copies, 1))
    return positions[-1, -1].tolist()


expected, actual = image_axis_of_last_row(1), image_axis_of_last_row(4)
print(f"positions of the last of 4 equal rows: expected {expected}, actual {actual}")
