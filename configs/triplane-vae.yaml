# The triplane VAE of LASA at its published size (25M values), for GPUs. Give --train_data.root and --val_data.root.
task:
  class_path: accel_train.recipes.triplane.TriplaneVAE
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, stretch: 0.25}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {category_names: true}
run_dir: runs/triplane-vae

epochs: 200
batch_size: 176 # 8 GPUs with 22 each
micro_batch_size: 22
eval_batch_size: 8
lr: {class_path: Cosine, init_args: {start: 6.875e-5, end: 1e-6, warmup_epochs: 5}} # 1e-4 × 176 / 256
weight_decay: 0.01
weight_decay_scales: {"*": 1}
clip_norm: 0.35

workers: 8
eval_every: 1000
best_metric: val/iou
best_mode: max
