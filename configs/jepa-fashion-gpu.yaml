# I-JEPA on Fashion-MNIST, sized for one GPU. Needs Debian's dataset-fashion-mnist, or the roots of your own copy.
task:
  class_path: accel_train.recipes.jepa.IJEPA
  init_args:
    model: vit_tiny
    depth: 6
    image_size: 28
    patch_size: 4
    predictor_width: 192
    predictor_depth: 2
    targets: 2
    target_scale: [0.25, 0.3]
    min_keep: 12
    probe_pixels: true
train_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz, size: 28}
val_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz, size: 28}
run_dir: runs/jepa-fashion-gpu
epochs: 100
batch_size: 512
precision: bf16
workers: 8
lr: {class_path: Cosine, init_args: {start: 1e-3, end: 1e-6, warmup_epochs: 10, warmup_start: 2e-4, offset: 1}}
lr_scales: {predictor: 3}
weight_decay: {class_path: Cosine, init_args: {start: 0.04, end: 0.4, offset: 1}}
schedules:
  ema_momentum: {class_path: Linear, init_args: {start: 0.95, end: 0.999}}
eval_at_start: true
eval_every: 2000
