# DisCo's own VAE, which takes its released checkpoints, for GPUs. Give --train_data.root and --val_data.root.
extends: triplane-vae
task: {init_args: {network: disco}}
run_dir: runs/triplane-vae-disco
