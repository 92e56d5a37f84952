name: f2-buffer-on-cpu
description: >-
  A device map keeps accelerate from moving the value-head wrapper, so a buffer on it stays on the CPU until DDP
  broadcasts it. Quantized loading sets such a map; it is given directly here, because bitsandbytes of that time has no
  CPU kernels. https://github.com/hiyouga/LlamaFactory/issues/32
trainer: f2_ppo.py:with_reward_buffer
parallelism: ddp
adapter: lora
include:
  - stack: {packages: [trl==0.4.4, accelerate==0.20.3]}
  - stack: {packages: [trl==0.8.1, accelerate==0.28.0]}
expect:
  - versions: [accelerate<0.22]
    signature: placement:broadcast
    reason: accelerate does not move a model that has a device map anywhere within it
