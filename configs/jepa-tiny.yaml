# I-JEPA on generated fabrics: a few minutes on a CPU, with no download.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args: {image_size: 32, patch_size: 4, width: 64, depth: 2, heads: 4, predictor_width: 32, predictor_depth: 2, min_keep: 4}
train_data: {class_path: accel_train.recipes.jepa.Patterns, init_args: {count: 100000, seed: 0}}
val_data: {class_path: accel_train.recipes.jepa.Patterns, init_args: {count: 2000, seed: 1}}
run_dir: runs/jepa-tiny
steps: 800
batch_size: 32
lr: {class_path: Cosine, init_args: {start: 2e-3, end: 1e-5, warmup_fraction: 0.1, warmup_start: 2e-4, offset: 1}}
weight_decay: {class_path: Cosine, init_args: {start: 0.04, end: 0.4, offset: 1}}
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.98, end: 1.0}}
eval_at_start: true
eval_every: 400
