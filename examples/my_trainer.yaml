name: my-trainer
matrix:
  trainer: ["my_trainer.py:subclass", "my_trainer.py:loop"]
  parallelism: [ddp, fsdp2, zero2]
grad_accum: 2
