# One best guess at a whole shape from one view of it, on a CPU. Give --train_data.root and --val_data.root.
extends: triplane-vae-meshes
task:
  class_path: accel_train.recipes.triplane.TriplaneCompletion
  init_args:
    encoder: closings
    radii: [2, 3, 6, 16]
    channels: 28
    resolution: 48
    width: 32
    blocks: 1
    unet_width: 32
    unet_depth: 3
    surface_points: 2048
    near_weight: 0.5
    iou_weight: 1
    kl_weight: 0
    halve_probability: 0
    mesh_resolution: 129
train_data: {init_args: {partial_points: 2048}}
val_data: {init_args: {partial_points: 2048}}
run_dir: runs/triplane-completion-meshes
steps: 6000
eval_every: 3000
