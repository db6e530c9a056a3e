# For `accelerate launch --config_file`: DDP on one machine. Change the count with --num_processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no"  # left to the run's config
