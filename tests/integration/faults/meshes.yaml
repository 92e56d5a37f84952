name: meshes
description: A planted fault for each kind of mesh, and for the metrics and the data, with the finding that it must give.
steps: 1
include:
  - {trainer: "meshes.py:second_gpu_left_out", parallelism: dp}
  - {trainer: "meshes.py:replicas_summed", parallelism: hsdp}
  - {trainer: "meshes.py:mesh_flattened", parallelism: hsdp}
  - {trainer: "meshes.py:tensor_ranks_count_as_data", parallelism: tp}
  - {trainer: "meshes.py:tensor_ranks_count_as_data", parallelism: fsdp2-tp}
  - {trainer: "meshes.py:positions_restart", parallelism: cp}
  - {trainer: "meshes.py:positions_restart", parallelism: sp}
  - {trainer: "meshes.py:metric_of_one_rank", parallelism: ddp}
  - {trainer: "meshes.py:padding_gathered", parallelism: ddp, trainer_args: {eval_strategy: steps, eval_steps: 1}}
  - {trainer: "meshes.py:last_batch_dropped", parallelism: ddp, rows: 21, checks: [data]}
expect:
  - {when: {trainer: "meshes.py:second_gpu_left_out"}, check: parity, match: the gradient norm, reason: planted}
  - {when: {trainer: "meshes.py:replicas_summed"}, check: parity, match: the gradient norm, reason: planted}
  - {when: {trainer: "meshes.py:mesh_flattened"}, check: engagement, match: should have 2 replicas, reason: planted}
  - {when: {trainer: "meshes.py:tensor_ranks_count_as_data"}, check: parity, match: the loss is, reason: planted}
  - {when: {trainer: "meshes.py:positions_restart"}, check: parity, match: the gradient norm, reason: planted}
  - {when: {trainer: "meshes.py:metric_of_one_rank"}, check: metrics, match: the logged, reason: planted}
  - {when: {trainer: "meshes.py:padding_gathered"}, check: metrics, match: the logged eval_, reason: planted}
  - {when: {trainer: "meshes.py:last_batch_dropped"}, check: data, match: trains on 16 of the 21 rows, reason: planted}
