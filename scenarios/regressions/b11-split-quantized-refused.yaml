name: b11-split-quantized-refused
description: >-
  A quantized model whose device map leaves out the first GPU is refused. bitsandbytes is a later release, for its CPU
  kernels. https://github.com/huggingface/accelerate/issues/2714
trainer: causal_lm
parallelism: device_map
quantization: nf4
first_gpu: 1
choose_gpus_by: index
include:
  - stack: {packages: [accelerate==0.29.3, bitsandbytes==0.48.2], as_of: 2024-05-03}
  - stack: {packages: [accelerate==0.30.0, bitsandbytes==0.48.2], as_of: 2024-05-03}
expect:
  - versions: [accelerate==0.29.3]
    check: crash
    match: on a different device
    reason: accelerate demands that the model's first device be the current one
