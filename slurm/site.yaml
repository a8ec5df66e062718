# honesty-train submit RECIPE --site slurm/site.yaml
# An example to copy and edit. Every key is optional; docs/scaling.md describes them.
# It is sized for the recipe llama3_70b on 80 GB GPUs. Its 141 GB of weights and the sampling batches take four of
# them. For a model that fits one GPU, give `sample` and `evaluate` one.
sbatch:                      # for every job: sbatch's long options, without the dashes
  account: my-project
  partition: gpu
  cpus-per-task: 8
modules: [cuda]
env:
  NCCL_DEBUG: WARN
  NCCL_SOCKET_IFNAME: ^lo,docker
# container: [apptainer, exec, --nv, /shared/images/honesty-train.sif]
save_seconds: 300            # the warning before the time limit: enough for one step or shard, and a checkpoint

sample:
  array: 4
  sbatch: {gpus-per-node: 4, mem: 256G, time: "2:00:00"}
build:
  sbatch: {partition: cpu, mem: 16G, time: "1:00:00"}
train:
  config_file: zero3
  sbatch: {nodes: 2, gpus-per-node: 8, cpus-per-task: 64, mem: 0, time: "8:00:00"}
evaluate:
  sbatch: {gpus-per-node: 4, mem: 256G, time: "2:00:00"}
