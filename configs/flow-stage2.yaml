# DCEIFlow, stage 2: go on from flow-stage1 with everything thawed. Pass --train_data.root and --val_data.root.
extends: flow-chairs
run_dir: runs/flow-stage2
load_weights: runs/flow-stage1
epochs: 100
lr: {init_args: {peak: 1e-4}}
