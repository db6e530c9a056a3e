# DCEIFlow, stage 1: train the event layers around frozen RAFT weights. Pass --train_data.root and --val_data.root.
extends: flow-chairs
run_dir: runs/flow-stage1
load_weights:
  path: runs/flow-raft
  # This layer has more inputs here, and RAFT's learned upsampling has no place.
  exclude: [update_block.encoder.conv, update_block.mask]
  strict: false
  freeze: true
epochs: 20
