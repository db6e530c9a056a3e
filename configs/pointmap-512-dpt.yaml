# DUSt3R at 512 px with the DPT head and the five published resolutions, on a mix of Co3D and RGB-D scans, for GPUs.
# Pass --train_data.datasets.co3d.root, --train_data.datasets.scans.root and --val_data.root (Co3D's).
# The paper starts from the linear stage: --load_weights "{path: runs/pointmap-512, strict: false}"
extends: pointmap-512
task: {init_args: {head: dpt}}
train_data:
  class_path: Mix
  init_args:
    datasets:
      co3d:
        class_path: accel_train.recipes.pointmap.Co3D
        init_args:
          split: train
          sizes: &sizes [[384, 512], [336, 512], [288, 512], [256, 512], [160, 512]]
          mask_background: 0.5
          zoom: 1.07
          color_jitter: 0.3
      scans:
        class_path: accel_train.recipes.pointmap.PosedFrames
        init_args: {sizes: *sizes, zoom: 1.07, color_jitter: 0.3}
    weights: {co3d: 1, scans: 1}
    length: 20000 # an epoch has 10,000 pairs of each dataset
run_dir: runs/pointmap-512-dpt
epochs: 90
lr: {init_args: {warmup_epochs: 15}}
