# A small triplane VAE on your own meshes, in a few minutes on a CPU. Give --train_data.root and --val_data.root.
extends: triplane-vae-tiny
task:
  init_args: {channels: 16, surface_points: 20_000, kl_weight: 0.003, halve_probability: 0.25, surface_metrics: true}
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, turn: true, stretch: 0.25, queries: 512, near_queries: 512, label_points: 25_000}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {category_names: true}
run_dir: runs/triplane-vae-meshes
steps: 1400
eval_batch_size: 6
eval_every: 700
save_every: 350
