name: f2-stages
description: >-
  The same report's matrix: SFT, then a reward model, then PPO, each with LoRA or QLoRA and each starting from the last
  one's adapter. `params` quantize the first two stages and `quantization` the third, which is the one that is checked.
  https://github.com/hiyouga/LlamaFactory/issues/32
trainer: f2_ppo.py:stages
parallelism: ddp
adapter: lora
precision: bf16
steps: 2
matrix:
  quantization: [none, nf4]
  params:
    - {sft: none, reward: none}
    - {sft: none, reward: nf4}
    - {sft: nf4, reward: none}
    - {sft: nf4, reward: nf4}
stack:  # the pinned PPO stack
  packages: [trl==1.12.0, transformers==5.16.1, accelerate==1.14.0, peft==0.20.0, datasets==5.0.1, deepspeed==0.19.6,
             bitsandbytes==0.50.2]
