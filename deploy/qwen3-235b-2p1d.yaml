# Qwen3-235B in FP8 on four hosts with eight 80 GiB GPUs each. Each of two prefill replicas takes
# one host, and the decode replica takes two. The model has no MTP layer.
# It has been planned with `cluster check --gpus-per-host 8 --gpu-memory 80GiB`, and never run.
# See docs/hosts.md.
version: 1
name: qwen3-235b-2p1d
model: Qwen/Qwen3-235B-A22B-FP8
backend: triton
max_model_len: 40960
ray:
  # This uses an existing Ray that spans the hosts. Without one, set `host` instead, and run
  # `cluster join` on the other hosts.
  address: auto
kv_transfer:
  transport: mooncake
  protocol: rdma
prefill:
  replicas: 2
  data_parallel_size: 2
  tensor_parallel_size: 4
  enable_expert_parallel: true
  max_num_batched_tokens: 8192
  max_num_seqs: 8
decode:
  replicas: 1
  data_parallel_size: 16
  enable_expert_parallel: true
  enable_eplb: true
  eplb_config: {num_redundant_experts: 16}
  max_num_batched_tokens: 256
  max_num_seqs: 64
  gpu_memory_utilization: 0.94
