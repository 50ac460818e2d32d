# This runs two prefill workers and one decode worker on three NVIDIA GPUs of 24 GB or more. With two
# GPUs it runs one prefill worker. With one, decode computes the prompts too, so that the weights are
# loaded only once. It has never run on a GPU, so run `make gpu-check` first. See docs/gpu.md.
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
  transport: auto   # For RDMA, write mooncake, and add `protocol: rdma`.
prefill:
  replicas: auto    # Write a number to try a handoff on one GPU, which must then have 80 GB.
  kv_port: 28000-28399
  gpus: auto        # Or give each worker's share of one GPU, such as 0.3.
  gpu_memory_utilization: 0.9
decode:
  replicas: 1
  kv_port: 28400-28799
  gpus: auto
  gpu_memory_utilization: 0.9
  max_num_seqs: 128
  cudagraph_mode: FULL_DECODE_ONLY
  cudagraph_capture_sizes: [1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128]
