name: full
matrix:
  trainer: [sft, dpo, ppo]
  parallelism: [single, ddp, fsdp1, fsdp2, zero1, zero2, zero3, zero2-offload, zero3-offload, fsdp2-offload, device_map]
  adapter: [none, lora]
  quantization: [none, int8, nf4]
