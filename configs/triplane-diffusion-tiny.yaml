# Shape completion from partial scans of generated shapes, in minutes on a CPU. Train triplane-vae-tiny first.
task:
  class_path: accel_train.recipes.triplane.TriplaneDiffusion
  init_args:
    vae: runs/triplane-vae-tiny
    widths: [32, 48]
    scan_encoder: voxels
    noise_mean: 0.5 # a short run gains most where the noise hides the whole shape
    condition_dropout: 0.1
train_data:
  class_path: accel_train.recipes.triplane.GeneratedShapes
  init_args: {seed: 0, training: true, partial_points: 2048, surface_points: 8192, queries: 1, near_queries: 1}
val_data:
  class_path: accel_train.recipes.triplane.GeneratedShapes
  init_args: {seed: 1, count: 28, partial_points: 2048, category_names: true}
run_dir: runs/triplane-diffusion-tiny

steps: 2000
batch_size: 4
eval_batch_size: 7
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.99]}}
lr: {class_path: Linear, init_args: {start: 4e-3, end: 0, warmup_fraction: 0.05}}
weight_decay: 0.01
clip_norm: 1.0

log_every: 100
eval_every: 1000
save_every: 500
