# The quickstart: a small triplane VAE on generated shapes. About two minutes on a CPU, with no download.
task:
  class_path: accel_train.recipes.triplane.TriplaneVAE
  init_args:
    channels: 12
    resolution: 32
    encoder: voxels
    width: 32
    blocks: 1
    frequencies: 3
    unet_depth: 0
    depth_basis: true
    surface_points: 8192
    near_weight: 0.5
    kl_weight: 0.01
    mesh_resolution: 65
train_data:
  class_path: accel_train.recipes.triplane.GeneratedShapes
  init_args: {seed: 0, training: true, turn: true, surface_points: 8192, queries: 512, near_queries: 512}
val_data:
  class_path: accel_train.recipes.triplane.GeneratedShapes
  init_args: {seed: 1, count: 28, category_names: true}
run_dir: runs/triplane-vae-tiny

steps: 1200
batch_size: 4
eval_batch_size: 7
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.99]}}
lr: {class_path: Linear, init_args: {start: 1e-2, end: 0, warmup_fraction: 0.05}}
weight_decay: 0.01
clip_norm: 1.0

log_every: 100
eval_every: 600
save_every: 300
