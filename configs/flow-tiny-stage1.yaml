# Tiny stage 1: train DCEIFlow's event layers around the frozen weights of flow-tiny-raft.
extends: flow-tiny-raft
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
train_data: {init_args: {events: true}}
val_data: {init_args: {events: true}}
run_dir: runs/flow-tiny-stage1
load_weights:
  path: runs/flow-tiny-raft
  # This layer has more inputs here, and RAFT's learned upsampling has no place.
  exclude: [update_block.encoder.conv, update_block.mask]
  strict: false
  freeze: true
