# This runs DeepSeek-V3 on three hosts with eight GPUs each, as two prefill workers and one decode
# worker. `cluster check` says how much memory each GPU needs. The file passes that check, but has
# never been run.
# See docs/models.md and docs/hosts.md.
version: 1
name: deepseek-v3
model: deepseek-ai/DeepSeek-V3
backend: triton
max_model_len: 32768
ray:
  # This uses an existing Ray that spans the hosts. Without one, set `host` instead, and run
  # `cluster join` on the other hosts.
  address: auto
  min_hosts: 3
router:
  host: 127.0.0.1
  port: 8000
kv_transfer:
  transport: mooncake
  protocol: rdma
prefill:
  replicas: 2
  tensor_parallel_size: 8
  kv_port: 28000-28399
decode:
  replicas: 1
  tensor_parallel_size: 8
  kv_port: 28400-28799
  max_num_seqs: 128
  cudagraph_mode: FULL_DECODE_ONLY
  cudagraph_capture_sizes: [1, 2, 4, 8, 16, 32, 64, 96, 128]
