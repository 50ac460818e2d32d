# Two prefill workers and one decode worker on NVIDIA cards: one of 80 GB, or three of 24 GB.
# Run `make gpu-check` first: see docs/gpu.md.
version: 1
name: 2p1d-gpu
model: Qwen/Qwen3-8B
dtype: auto
backend: triton
max_model_len: 16384
router:
  host: 127.0.0.1
  port: 8000
kv_transfer:
  transport: auto   # or mooncake, with `protocol: rdma`
prefill:
  replicas: 2
  kv_port: 28000-28399
  gpus: auto        # or a share of one card, such as 0.3
  gpu_memory_utilization: 0.9
decode:
  replicas: 1
  kv_port: 28400-28799
  gpus: auto
  gpu_memory_utilization: 0.9
  max_num_seqs: 128
  cudagraph_mode: FULL_DECODE_ONLY
  cudagraph_capture_sizes: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
