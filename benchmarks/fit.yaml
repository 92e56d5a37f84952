# Published peaks of GPU memory, which `fit.py` holds the check `fit` against. They were chosen before the check ran on
# any, and none is dropped for its error. Only the first three had been tried, with a prototype that had no allocator.
#
# `allocated` and `reserved` are in GiB. They cover `phases` on `rank`, or on the fullest rank where none is given.
# Commands run in `fit/` on the default stack, unless an entry has pins under `with`. The scripts there are our own, and
# follow the source's code at the commit that `code` names. Every job was published as fitting into `gpu_memory`.
#
# Left out: figures whose longest batch is unknown, such as PEFT's method comparison, and all compiled runs but one,
# because virtual GPUs run `torch.compile` eagerly.

# Rank 0's max_memory_reserved, and twice max_memory_allocated, over 2**30. The peaks are reset after loading, but the
# allocator's cache is not emptied then. Rows are cut to one length. The code does not set expandable segments.
# The source pins no versions. It ran about torch 2.2, transformers 4.39, PEFT 0.10 and bitsandbytes 0.43.0, and the
# script restores their fp32 logits, bf16 adapters, and the inputs that quantized layers held on to. It does not restore:
# - transformers' tables of sines in each layer, up to 0.13 GiB, and its explicit mask, which rules out flash attention;
# - loading on rank 0 alone, and quantizing in several threads. Here each rank does what rank 0 did, in one thread.
# FSDP1 frees across streams, so its reserved peak depends on timing. Peaks over 22 GiB may have been capped by the GPU.
answer-ai-lora-512: &answer-ai
  source: https://github.com/AnswerDotAI/fsdp_qlora/blob/e877dda5026dfd964cccdb92a4532da587cbdae0/benchmarks_03_2024.md
  credit: Jonathan Whitaker, Benjamin Warner and Kerem Turgutlu, Answer.AI
  code: train.py at 8a89266
  gpu: RTX 3090
  gpu_memory: 24GiB
  gpus: 2
  rank: 0
  phases: [training]
  env: {}
  published: {allocated: 8.28, reserved: 10.24}
  command: torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 1 --tokens 512
answer-ai-lora-2048:
  <<: *answer-ai
  published: {allocated: 9.16, reserved: 10.22}
  command: torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 1 --tokens 2048
answer-ai-lora-batch-4:
  <<: *answer-ai
  published: {reserved: 16.14}
  command: torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 4 --tokens 2048
answer-ai-lora-replicated:
  <<: *answer-ai
  published: {reserved: 22.04}
  command: >-
    torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 4 --tokens 2048 --replicate
answer-ai-lora-offload:
  <<: *answer-ai
  gpu: RTX 4090
  published: {reserved: 22.69}
  command: >-
    torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 10 --tokens 2048 --offload
answer-ai-qlora-2048:
  <<: *answer-ai
  published: {reserved: 5.21}
  command: >-
    torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 1 --tokens 2048 --quantize
answer-ai-qlora-batch-4:
  <<: *answer-ai
  published: {reserved: 11.22}
  command: >-
    torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 4 --tokens 2048 --quantize
answer-ai-qlora-offload:
  <<: *answer-ai
  gpu: RTX 4090
  published: {reserved: 22.38}
  command: >-
    torchrun --standalone --nproc-per-node 2 like_answer_ai.py --model llama-2-7b --batch 12 --tokens 2048 --quantize
    --offload

# max_memory_allocated over 1e9, converted here, and never reset. The code does not set expandable segments.
# Batches are padded to their longest row and rows are cut at 512 tokens, which the data reaches, so the peak is that of
# a batch of 512. The source accumulates 4 or 8 passes where the script takes 2, which hold as many gradients.
# The script leaves out generating one sample and saving, and uses linear layers where LitGPT's LoRA uses a convolution.
litgpt-full-1b: &litgpt
  source: https://github.com/Lightning-AI/litgpt/blob/5895df1004c3d05ef69f7aeffcfee757dbc42d58/config_hub/finetune/README.md
  credit: LitGPT, Lightning AI
  code: litgpt/finetune/ and config_hub/finetune/ at 5895df1
  gpu: A10G
  gpu_memory: 22GiB  # sold as 24 GB
  gpus: 1
  phases: [loading, training, evaluation]
  env: {}
  published: {allocated: 13.13}  # 14.10 GB
  command: python like_litgpt.py --model tinyllama-1.1b --batch 4 --tokens 512 --accumulate 2
litgpt-lora-1b:
  <<: *litgpt
  published: {allocated: 12.57}  # 13.50 GB
  command: python like_litgpt.py --model tinyllama-1.1b --batch 8 --tokens 512 --lora everywhere
litgpt-lora-7b:
  <<: *litgpt
  published: {allocated: 18.41}  # 19.77 GB
  command: python like_litgpt.py --model llama-2-7b --batch 2 --tokens 512 --accumulate 2 --lora query-value
litgpt-lora-8b:
  <<: *litgpt
  published: {allocated: 18.37}  # 19.73 GB
  command: python like_litgpt.py --model llama-3-8b --batch 1 --tokens 512 --accumulate 2 --lora query-value

# The row "+ Packed Dataset", the only one that is packed and not compiled. The figure is active_bytes.all.peak over
# 2**30, reset at each step. On one stream, active and allocated bytes are the same.
# The table implies AdamW with bf16 state, but does not say whether it was fused. The peak is in the loss either way.
# The source runs compiled flex attention and the script flash attention, and neither keeps scores. The script has no
# table of rotary positions, which takes 0.06 GiB in the source.
torchtune-full-3b:
  source: https://github.com/pytorch/torchtune/blob/1814feb17a9038e1a8053ce93111bd26774a8db6/README.md#optimization-flags
  credit: The torchtune team, Meta
  code: recipes/full_finetune_single_device.py at 1814feb
  gpu: A100
  gpu_memory: 80GiB
  gpus: 1
  phases: [training]
  env: {}
  published: {allocated: 60.0}
  command: python like_torchtune.py --model llama-3.2-3b --batch 2 --tokens 4096

# memory_reserved over 2**30 after an epoch. Nothing empties the cache, so that is the peak since the start. Rows have
# one length, and the code does not set expandable segments. It ran torch 2.6 on an A100 whose size is not given, so the
# smaller one is assumed. The script leaves out generating 50 tokens for one prompt.
raschka-full-fp32: &raschka
  source: https://github.com/rasbt/LLMs-from-scratch/tree/28c65cdfbc3338e2e040016eea4b7fdf556e4d57/ch05/10_llm-training-speed
  credit: Sebastian Raschka, Build a Large Language Model (From Scratch)
  code: 00_orig.py at 28c65cd
  gpu: A100
  gpu_memory: 40GiB
  gpus: 1
  phases: [loading, training, evaluation]
  env: {}
  published: {reserved: 26.2617}
  command: python like_raschka.py
raschka-full-flash:
  <<: *raschka
  code: 01_opt_single_gpu.py at 28c65cd, without the changes that follow step 7
  published: {reserved: 5.9004}
  command: python like_raschka.py --tuned

# Table 1. The page says only "Memory(GiB)". The trainer's log prints reserved_bytes.all.peak over 2**30 under that name,
# and sends the active peak to TensorBoard alone, so the figures are taken as reserved. Peaks are reset after loading
# and every ten steps. The launch script sets expandable segments. Rows are packed, and their length and the kind of
# selective checkpointing are those of llama3_8b.toml. It ran a nightly of torch from December 2024.
torchtitan-full-8b: &torchtitan
  source: https://github.com/pytorch/torchtitan/blob/b5bcd76c66d0acb1a08b176d9639425bc55e0b2a/benchmarks/llama3_h100_202412_torchtitan.md
  credit: The torchtitan team, Meta
  code: train.py and train_configs/llama3_8b.toml at 9dec370
  gpu: H100
  gpu_memory: 95GiB  # sold as 96 GB
  gpus: 8
  phases: [training]
  env: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"}
  published: {reserved: 82.4}
  command: torchrun --standalone --nproc-per-node 8 like_torchtitan.py --model llama-3-8b --batch 2 --tokens 8192
# This one shows what it costs in accuracy that nothing is compiled: expect the figure of the run above.
torchtitan-full-8b-compiled:
  <<: *torchtitan
  published: {reserved: 77.0}
  command: >-
    torchrun --standalone --nproc-per-node 8 like_torchtitan.py --model llama-3-8b --batch 2 --tokens 8192 --compile
