name: a08-stream-split-twice
description: >-
  A stream that is already split by rank is split again, so most of its rows are never trained on.
  https://github.com/huggingface/accelerate/issues/3547
parallelism: ddp
data: stream
rows: 32
matrix:
  trainer: ["a08_stream.py:split_by_hand", causal_lm]
expect:
  - when: {trainer: "a08_stream.py:split_by_hand"}
    check: data
    match: an epoch loses rows
    reason: accelerate cannot tell that the stream has been split
