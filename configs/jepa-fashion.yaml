# I-JEPA on Fashion-MNIST, sized for a CPU. Needs Debian's dataset-fashion-mnist, or the roots of your own copy.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args:
    image_size: 28
    patch_size: 7
    width: 96
    depth: 3
    heads: 4
    predictor_width: 96
    predictor_depth: 1
    targets: 2
    target_scale: [0.25, 0.3]
    min_keep: 3
train_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz, size: 28}
val_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz, size: 28}
run_dir: runs/jepa-fashion
steps: 4000
batch_size: 32
eval_batch_size: 100
lr: {class_path: Cosine, init_args: {start: 1e-3, end: 1e-5, warmup_fraction: 0.05, offset: 1}}
# In a short run, a quick predictor and a quick target keep the features from collapsing.
lr_scales: {predictor: 3}
weight_decay: 0.04
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.9, end: 0.99}}
eval_at_start: true
eval_every: 1000
