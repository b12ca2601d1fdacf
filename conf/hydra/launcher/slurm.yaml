# python -m specflow -m +experiment=... hydra/launcher=slurm hydra.launcher.partition=NAME
defaults:
  - submitit_slurm
  - resources

mem_gb: 512  # per node. Many clusters would otherwise give a job a few gigabytes
signal_delay_s: 180  # before the time limit: checkpoint, and requeue
max_num_timeout: 10
