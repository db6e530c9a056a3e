# Shape completion on your own meshes, on a triplane-vae-meshes run. Give --train_data.root and --val_data.root.
task:
  class_path: accel_train.recipes.triplane.TriplaneDiffusion
  init_args:
    vae: runs/triplane-vae-meshes
    widths: [32, 48]
    scan_encoder: voxels
    noise_mean: 0.5 # a short run gains most where the noise hides the whole shape
    condition_dropout: 0.1
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, partial_points: 2048, turn: true, stretch: 0.25, label_points: 25_000}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {partial_points: 2048}
run_dir: runs/triplane-diffusion-meshes

steps: 2000
batch_size: 4
eval_batch_size: 6
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.99]}}
lr: {class_path: Linear, init_args: {start: 4e-3, end: 0, warmup_fraction: 0.05}}
weight_decay: 0.01
clip_norm: 1.0

log_every: 100
eval_every: 1000
save_every: 500
