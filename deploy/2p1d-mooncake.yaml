# This is 2p1d.yaml with KV transfers over the Mooncake transfer engine instead of IPC.
# Mooncake listens on every interface without authentication, so use a trusted network.
version: 1
name: 2p1d-mooncake
model: HuggingFaceTB/SmolLM2-135M-Instruct   # A Hugging Face name or a folder.
dtype: auto
backend: auto
max_model_len: 4096
router:
  host: 127.0.0.1
  port: 8000
kv_transfer:
  transport: mooncake
  protocol: tcp   # For RDMA, write rdma, and optionally add `device: mlx5_0`.
prefill:
  replicas: 2
  kv_port: 28000-28399
decode:
  replicas: 1
  kv_port: 28400-28799
  cudagraph_mode: FULL_DECODE_ONLY
  cudagraph_capture_sizes: [1, 2, 4, 8, 16, 24, 32]
