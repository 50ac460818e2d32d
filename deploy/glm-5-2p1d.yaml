# GLM-5 in FP8 on eight hosts with eight 80 GiB GPUs each. Each of two prefill replicas
# takes two hosts, and the decode replica takes four.
# It has been planned with `cluster check --gpus-per-host 8 --gpu-memory 80GiB`, and never run.
# See docs/hosts.md.
version: 1
name: glm-5-2p1d
model: zai-org/GLM-5-FP8
backend: triton
max_model_len: 65536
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
  tensor_parallel_size: 8
  enable_expert_parallel: true
  max_num_batched_tokens: 8192
  max_num_seqs: 8
decode:
  replicas: 1
  data_parallel_size: 32
  enable_expert_parallel: true
  max_num_batched_tokens: 256
  max_num_seqs: 32
  gpu_memory_utilization: 0.94
  speculative_config: {method: mtp, num_speculative_tokens: 1}
