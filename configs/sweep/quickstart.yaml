# For `wandb sweep`: searches the quickstart's learning rate and weight decay, each trial in a folder of its own.
program: accel_train
method: random
run_cap: 12
metric: {name: val/iou, goal: maximize}
parameters:
  lr.start: {distribution: log_uniform_values, min: 0.001, max: 0.02}
  weight_decay: {values: [0.0, 0.01, 0.1]}
command: ["${env}", "${interpreter}", -m, "${program}", train, triplane-vae-tiny, --wandb=true, "${args}"]
