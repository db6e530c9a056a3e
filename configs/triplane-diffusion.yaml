# LASA's shape completion at its published size, on a triplane-vae run. Give --train_data.root and --val_data.root.
# To condition on LASA's image features too:
#   --task.image_width 1280 --task.image_dropout 0.5 --train_data.views 5 --val_data.views 5
task:
  class_path: accel_train.recipes.triplane.TriplaneDiffusion
  init_args: {vae: runs/triplane-vae}
train_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {training: true, partial_points: 2048, stretch: 0.25}
val_data:
  class_path: accel_train.recipes.triplane.Shapes
  init_args: {partial_points: 2048, category_names: true}
run_dir: runs/triplane-diffusion

epochs: 1000
batch_size: 352 # 8 GPUs with two micro-batches each
micro_batch_size: 22
eval_batch_size: 8
lr: {class_path: Cosine, init_args: {start: 1.375e-4, end: 1e-6, warmup_epochs: 40}} # 1e-4 × 352 / 256
weight_decay: 0.01
weight_decay_scales: {"denoiser.*": 1}

workers: 8
eval_every: 2000
best_metric: val/iou
best_mode: max
