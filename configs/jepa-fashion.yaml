# I-JEPA on Fashion-MNIST, sized for a CPU. Needs Debian's dataset-fashion-mnist, or the roots of your own copy.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args: {image_size: 28, patch_size: 4, width: 64, depth: 2, heads: 4, predictor_width: 32, predictor_depth: 2, min_keep: 4}
train_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz, size: 28}
val_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz, size: 28}
run_dir: runs/jepa-fashion
steps: 2500
batch_size: 32
eval_batch_size: 100
lr: {class_path: Cosine, init_args: {start: 2e-3, end: 1e-5, warmup_fraction: 0.1, warmup_start: 2e-4, offset: 1}}
weight_decay: {class_path: Cosine, init_args: {start: 0.04, end: 0.4, offset: 1}}
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.98, end: 1.0}}
eval_at_start: true
eval_every: 1250
