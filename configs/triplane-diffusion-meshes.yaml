# Shape completion on your own meshes, on a triplane-vae-meshes run. Give --train_data.root and --val_data.root.
extends: triplane-diffusion-tiny
task: {init_args: {vae: runs/triplane-vae-meshes}}
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, partial_points: 2048, turn: true, stretch: 0.25, label_points: 25_000}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {partial_points: 2048, category_names: true}
run_dir: runs/triplane-diffusion-meshes
eval_batch_size: 6
