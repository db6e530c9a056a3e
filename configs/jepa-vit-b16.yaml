# I-JEPA ViT-B/16 as published, for ImageNet on GPUs. Pass --train_data.root and --val_data.root.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args: {model: vit_base, image_size: 224, patch_size: 16}
train_data: {class_path: accel_train.recipes.jepa.Images, init_args: {size: 224, crop_scale: [0.3, 1.0]}}
val_data: {class_path: accel_train.recipes.jepa.Images, init_args: {size: 224}}
run_dir: runs/jepa-vit-b16
epochs: 600
batch_size: 2048
micro_batch_size: 128
precision: bf16
workers: 10
# stretch is the original's ipe_scale. Change it in all three schedules.
lr:
  class_path: Cosine
  init_args: {start: 1e-3, end: 1e-6, warmup_epochs: 40, warmup_start: 2e-4, offset: 1, stretch: 1.0}
weight_decay: {class_path: Cosine, init_args: {start: 0.04, end: 0.4, offset: 1, stretch: 1.0}}
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.996, end: 1.0, stretch: 1.0}}
eval_every: 6250
