# A small triplane VAE on your own meshes, in a few minutes on a CPU. Give --train_data.root and --val_data.root.
task:
  class_path: accel_train.recipes.triplane.TriplaneVAE
  init_args:
    channels: 16
    resolution: 32
    encoder: voxels
    width: 32
    blocks: 1
    frequencies: 3
    unet_depth: 0
    depth_basis: true
    near_weight: 0.5
    kl_weight: 0.003
    halve_probability: 0.25
    mesh_resolution: 65
    surface_metrics: true
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, turn: true, stretch: 0.25, queries: 512, near_queries: 512, label_points: 25_000}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
run_dir: runs/triplane-vae-meshes

steps: 1400
batch_size: 4
eval_batch_size: 6
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.99]}}
lr: {class_path: Linear, init_args: {start: 1e-2, end: 0, warmup_fraction: 0.05}}
weight_decay: 0.01
clip_norm: 1.0

log_every: 100
eval_every: 700
save_every: 350
