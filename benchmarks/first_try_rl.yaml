name: first_try_rl
description: >-
  Five public reports of silent bugs in reinforcement learning, each as a user would try it. All were listed before any
  was run. `params.report` names the report. Two need a script, and are described at the end.
trainer: grpo
parallelism: ddp
generation: vllm
checks: [rollouts, parity]
include:
  # https://github.com/huggingface/trl/issues/4159, fixed in 0.24.0. At a temperature other than 1, the importance
  # ratio is taken against the engine's raw log-probabilities.
  # First result: caught, as `rollouts:log-probabilities` at the line that makes the engine. It came with a false
  # alarm in `parity`, which the same release also gave at a temperature of 1.
  - {params: {report: trl 4159}, trainer_args: {temperature: 0.6}, stack: {packages: [trl==0.23.1]}}
  # https://github.com/huggingface/trl/issues/6688. With LoRA in bf16, each synchronisation merges and unmerges the
  # adapter, and the rounding moves the frozen weights.
  # First result: missed; the case passed. Its weights are fp32 under autocast, so they hardly move. A later try with
  # weights in bf16, of which 3,418 in 73,728 moved in two steps, passed too.
  - {params: {report: trl 6688}, adapter: lora, precision: bf16, stack: {packages: [trl==1.12.0]}}
  # https://github.com/huggingface/trl/pull/7269. With top_p below 1, the engine normalises over the kept tokens and
  # the trainer over all, so the importance ratio of an unchanged policy is the kept mass and not 1.
  # First result: missed; the case passed, while TRL logged a mean importance ratio of 0.12.
  - {params: {report: trl 7269}, trainer_args: {top_p: 0.8}, stack: {packages: [trl==1.12.0]}}

# The other two run offline, in a folder that `write` of tests/support/large_model.py has filled:
#
#     samestep check --gpus 2 --checks rollouts,parity --with STACK -- torchrun --nproc-per-node 2 SCRIPT
#
# https://github.com/huggingface/trl/issues/5514, fixed in 1.8.0. With a server, Online DPO makes a completion of each
# token, and generates for every second prompt only. The stack is `trl[vllm]==1.7.1`.
# First result: caught, as `crash:shape mismatch` where the ranks broadcast lists of unequal length, and not by
# `rollouts`. A later try on one GPU, where the bug is silent, passed.
#
#     import zlib, datasets, transformers
#     from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer
#     def score(completions, **_):
#         return [zlib.crc32(str(each).encode()) / 2**32 for each in completions]
#     args = OnlineDPOConfig("out", per_device_train_batch_size=4, max_steps=4, max_new_tokens=16, use_vllm=True, vllm_mode="server")
#     OnlineDPOTrainer(
#         "model", reward_funcs=score, args=args, train_dataset=datasets.load_dataset("prompts", split="train"),
#         processing_class=transformers.AutoTokenizer.from_pretrained("model"),
#     ).train()
#
# https://github.com/huggingface/trl/pull/6673. With a server, the turn after a tool call is generated from the first
# history of each group, and appended to all of them. The stack is `trl==1.12.0` with `jmespath`.
# First result: missed; the command passed.
#
#     import zlib, datasets, transformers, trl, trl.trainer.grpo_trainer as grpo
#     def score(completion_ids, **_):
#         return [zlib.crc32(str(each).encode()) / 2**32 for each in completion_ids]
#     def look():
#         """Looks something up."""
#         return "w1 w2"
#     def parse(tokenizer, ids, prefix):  # a random model calls no tool, so each first turn is read as a call
#         calls = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
#         return {"role": "assistant", "content": tokenizer.decode(ids), "tool_calls": calls}
#     grpo.parse_response = parse
#     tokenizer = transformers.AutoTokenizer.from_pretrained("model")
#     tokenizer.response_template = {}
#     tokenizer.chat_template = (
#         "{% for m in messages %}<s> {{ m.role }} {{ m.content }} {{ m.tool_calls or '' }} </s> {% endfor %}"
#         "{% if add_generation_prompt %}<s> assistant {% endif %}"
#     )
#     rows = datasets.load_dataset("prompts", split="train").map(lambda row: {"prompt": [{"role": "user", "content": row["prompt"]}]})
#     args = trl.GRPOConfig(
#         "out", per_device_train_batch_size=4, num_generations=4, max_steps=4, max_completion_length=64,
#         max_tool_calling_iterations=1, save_strategy="no", use_vllm=True, vllm_mode="server",
#     )
#     trl.GRPOTrainer("model", score, args, rows, processing_class=tokenizer, tools=[look]).train()
