name: a11-mask-for-every-position
description: >-
  Llama makes its causal mask for every position that the model has, however short the rows are.
  https://github.com/huggingface/transformers/issues/29484
trainer: causal_lm
model: ./configs/llama_4k
batch_size: 2
# These releases also shuffle rows differently, which one step on all the rows does not show.
steps: 1
checks: [memory]
matrix:
  stack: [{packages: [transformers==4.37.2]}, {packages: [transformers==4.38.2]}]
expect:
  - versions: [transformers==4.38.2]
    check: memory
    match: peak memory grew
    reason: the mask has the square of max_position_embeddings entries, for each row
