# I-JEPA on generated fabrics: a few minutes on a CPU, with no download.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args:
    image_size: 32
    patch_size: 4
    width: 64
    depth: 2
    heads: 4
    predictor_width: 64
    predictor_depth: 1
    targets: 2
    target_scale: [0.25, 0.3]
    min_keep: 12
train_data: {class_path: accel_train.recipes.jepa.Patterns, init_args: {count: 100000, seed: 0}}
val_data: {class_path: accel_train.recipes.jepa.Patterns, init_args: {count: 2000, seed: 1}}
run_dir: runs/jepa-tiny
steps: 800
batch_size: 32
lr: {class_path: Cosine, init_args: {start: 1e-3, end: 1e-5, warmup_fraction: 0.05, offset: 1}}
# In a short run, a quick predictor and a quick target keep the features from collapsing.
lr_scales: {predictor: 3}
weight_decay: 0.04
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.9, end: 0.99}}
eval_at_start: true
eval_every: 400
