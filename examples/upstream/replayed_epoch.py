"""TRL 1.20.0: GRPO, resumed in a later epoch, replays the order of the first. Runs on the CPU.

`RepeatSampler`, which RLOO uses too, has no `set_epoch`, and its generator starts again from the seed.

    python replayed_epoch.py
"""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

words = {word: index for index, word in enumerate(["<pad>", "<eos>", *"abcdefgh"])}
backend = Tokenizer(models.WordLevel(words))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", padding_side="left")
torch.manual_seed(0)
config = LlamaConfig(vocab_size=10, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)


def prompts_seen(folder, checkpoint=None):
    seen = []

    def reward(prompts, **_):
        seen.extend(prompts[::2])
        return [float(index % 2) for index in range(len(prompts))]

    args = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        num_train_epochs=2,
        save_strategy="epoch",
        per_device_train_batch_size=8,
        num_generations=2,
        max_completion_length=2,
    )
    rows = Dataset.from_dict({"prompt": list("abcdefgh")})
    trainer = GRPOTrainer(LlamaForCausalLM(config), reward, args, train_dataset=rows, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=checkpoint)
    return "".join(seen)


with TemporaryDirectory() as folder:
    whole = prompts_seen(folder)
    resumed = prompts_seen(folder, f"{folder}/checkpoint-2")
print(f"prompts of the second epoch: expected {whole[8:]}, actual {resumed} (the first epoch had {whole[:8]})")
