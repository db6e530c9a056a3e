# A triplane VAE that keeps thin walls, for a few hundred meshes and a CPU. Give --train_data.root and --val_data.root.
task:
  class_path: accel_train.recipes.triplane.TriplaneVAE
  init_args:
    encoder: closings
    radii: [1, 2, 3, 6]
    channels: 28
    resolution: 48
    width: 32
    blocks: 1
    unet_width: 32
    unet_depth: 3
    surface_points: 2048
    near_weight: 0.5
    iou_weight: 1
    kl_weight: 0.001
    halve_probability: 0
    mesh_resolution: 129
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, turn: true, stretch: 0.25, surface_points: 2048}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {category_names: true}
run_dir: runs/triplane-vae-meshes

steps: 5000
batch_size: 4
optimizer: {class_path: AdamW, init_args: {betas: [0.9, 0.99]}}
lr: {class_path: Linear, init_args: {start: 3e-3, end: 0, warmup_fraction: 0.03}}
weight_decay: 0.01
clip_norm: 1.0

log_every: 100
eval_every: 2500
save_every: 500
