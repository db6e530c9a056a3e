# I-JEPA on Fashion-MNIST, sized for a CPU. Needs Debian's dataset-fashion-mnist, or the roots of your own copy.
extends: jepa-tiny
task:
  init_args: {image_size: 28, patch_size: 7, width: 96, depth: 3, predictor_width: 96, min_keep: 3}
train_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz, size: 28}
val_data:
  class_path: accel_train.recipes.jepa.Images
  init_args: {root: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz, size: 28}
run_dir: runs/jepa-fashion
steps: 4000
eval_batch_size: 100
eval_every: 1000
