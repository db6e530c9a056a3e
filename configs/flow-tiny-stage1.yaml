# Tiny stage 1: train DCEIFlow's event layers around the frozen weights of flow-tiny-raft.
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
run_dir: runs/flow-tiny-stage1
load_weights:
  path: runs/flow-tiny-raft
  # This layer has more inputs here, and RAFT's learned upsampling has no place.
  exclude: [update_block.encoder.conv, update_block.mask]
  strict: false
  freeze: true
steps: 600
batch_size: 4
lr: {class_path: OneCycle, init_args: {peak: 8e-4, warmup_fraction: 0.05}}
schedules:
  beta1: {class_path: OneCycle, init_args: {peak: 0.85, start: 0.95, end: 0.95, warmup_fraction: 0.05}}
weight_decay: 1e-4
weight_decay_scales: {"*": 1}
clip_norm: 1
