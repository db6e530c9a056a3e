# Tiny stage 2: go on from flow-tiny-stage1 with everything thawed.
task:
  class_path: accel_train.recipes.flow.DCEIFlow
  init_args:
    width: 0.25
    levels: 2
    radius: 2
    iterations: 2
    feature_weight: 0.1
    bidirectional: false
    event_norm: layer
    motion_init: true
train_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 100000, size: [48, 48], seed: 0}
val_data:
  class_path: accel_train.recipes.flow.MovingLayers
  init_args: {count: 128, size: [48, 48], seed: 1}
run_dir: runs/flow-tiny-stage2
load_weights: runs/flow-tiny-stage1
steps: 600
batch_size: 4
lr: {class_path: OneCycle, init_args: {peak: 5e-4, warmup_fraction: 0.05}}
schedules:
  beta1: {class_path: OneCycle, init_args: {peak: 0.85, start: 0.95, end: 0.95, warmup_fraction: 0.05}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
