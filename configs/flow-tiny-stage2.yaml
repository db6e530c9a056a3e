# Tiny stage 2: go on from flow-tiny-stage1 with everything thawed.
extends: flow-tiny-stage1
run_dir: runs/flow-tiny-stage2
load_weights: runs/flow-tiny-stage1
lr: {init_args: {peak: 5e-4}}
