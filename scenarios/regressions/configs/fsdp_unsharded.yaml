distributed_type: FSDP
fsdp_config:
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_sharding_strategy: NO_SHARD
  fsdp_use_orig_params: true
  fsdp_cpu_ram_efficient_loading: false
