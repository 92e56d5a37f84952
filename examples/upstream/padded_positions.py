"""TRL 1.20.0: GRPO's score of a completion depends on its left padding, with absolute positions. Runs on the CPU.

GRPO and RLOO score without position ids, whereas `generate` derives them from the attention mask.

    python padded_positions.py
"""

from tempfile import TemporaryDirectory

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

words = {word: index for index, word in enumerate(["<pad>", "<eos>", *"abcdefgh"])}
backend = Tokenizer(models.WordLevel(words))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<eos>", padding_side="left")
torch.manual_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=10, n_embd=32, n_layer=1, n_head=4))


def reward(prompts, **_):
    return [0.0] * len(prompts)


def log_probability(trainer, padding):
    """Score the completion "c d e" of the prompt "a b", as the trainer's loss does."""
    ids = torch.tensor([[0] * padding + [2, 3, 4, 5, 6]])
    return trainer._get_per_token_logps_and_entropies(model.eval(), ids, (ids != 0).long(), 3)[0].sum().item()


with TemporaryDirectory() as folder:
    args = GRPOConfig(folder, use_cpu=True, bf16=False)
    rows = Dataset.from_dict({"prompt": ["a b"]})
    trainer = GRPOTrainer(model, reward, args, train_dataset=rows, processing_class=tokenizer)
    expected, actual = log_probability(trainer, 0), log_probability(trainer, 3)
print(f"log-probability after 3 tokens of padding: expected {expected:.4f}, actual {actual:.4f}")
