name: first_try
description: >-
  Ten public reports of multi-GPU training bugs that samestep was not built against, each as a user would try it.
  `params.report` names the report.
steps: 2
trainer: causal_lm
include:
  # Its first try had rows of unequal length, on which another bug of that release hides it.
  - {params: {report: trl 2468}, trainer: dpo, parallelism: ddp, ragged_rows: false, stack: {packages: [trl==0.12.2]}}
  - {params: {report: transformers 33413}, parallelism: fsdp1, grad_accum: 4, rows: 8, epochs: 2, stack: {packages: [transformers==4.45.2]}}
  - {params: {report: transformers 29561}, parallelism: ddp, grad_accum: 4, rows: 24, stack: {packages: [transformers==4.45.2]}}
  - {params: {report: transformers 36492}, parallelism: dp, stack: {packages: [transformers==4.46.3]}}
  - {params: {report: transformers 40799}, parallelism: dp, stack: {packages: [transformers==4.55.4]}}
  - {params: {report: transformers 38837}, trainer: dpo, parallelism: ddp, grad_accum: 4, rows: 24, stack: {packages: [transformers==4.52.4]}}
  - {params: {report: transformers 35808}, parallelism: zero2, grad_accum: 2, stack: {packages: [transformers==4.48.1]}}
  - {params: {report: transformers 48167}, parallelism: cp, trainer_args: {eval_strategy: steps, eval_steps: 2}, stack: {packages: [trl==1.8.0]}}
  - {params: {report: transformers 37197}, model: gemma3, grad_accum: 4, parallelism: ddp, stack: {packages: [transformers==4.50.3]}}
  - {params: {report: trl 3068}, trainer: orpo, parallelism: ddp, stack: {packages: [trl==0.15.2]}}
