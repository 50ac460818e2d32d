# One worker that prefills and decodes on every core: the baseline for the split clusters.
version: 1
name: colocated
model: HuggingFaceTB/SmolLM2-135M-Instruct   # a hub name or a folder
max_model_len: 4096
router:
  host: 127.0.0.1
  port: 8000
prefill:
  replicas: 0
decode:
  replicas: 1
  kv_port: 28400-28799
  cudagraph_mode: FULL_DECODE_ONLY
  cudagraph_capture_sizes: [1, 2, 4, 8, 16, 24, 32]
