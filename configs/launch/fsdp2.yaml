# For `accelerate launch --config_file`: FSDP2 on one machine, with each transformer block a unit of its own.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no"  # left to the run's config
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  # Name the classes of your own blocks. They must be used by calling them, as only that gathers their weights.
  fsdp_transformer_layer_cls_to_wrap: Block,DecoderBlock
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false
  fsdp_activation_checkpointing: false  # use the run's activation_checkpointing
