# It sets every key, so it loads but describes no cluster that could run.
version: 1
name: every
model: org/model
served_model_name: [first, second]
revision: abc123
tokenizer: org/tokenizer
chat_template: "{{ messages }}"
tool_call_parser: hermes
reasoning_parser: qwen3
hf_overrides: {num_hidden_layers: 2, rope_scaling: {rope_type: yarn, factor: 4.0}}
load_format: dummy
dtype: bf16
backend: reference
max_model_len: 2048
enable_prefix_caching: false
poison_free_blocks: true
failover: false
ray:
  address: 10.0.0.1:6380
  host: 10.0.0.2
  port: 6381
  resources: {decode: 2}
  min_hosts: 3
  wait_s: 90
router:
  host: "::1"
  port: 8001
  api_key: example
  max_queued_requests: 7
  keep_alive_s: 11
  drain_timeout_s: 2.5
  failover_timeout_s: 45
  allowed_origins: ["https://app.example"]
  policy: least_loaded
  local_prefill_steps: 0.5
kv_transfer:
  transport: mooncake
  host: 10.0.0.3
  advertise_host: 10.0.0.4
  protocol: rdma
  device: mlx5_0,mlx5_1
  reserved_ports: [28010-28019, 28100]
  timeout_s: 9
kv_pool:
  size: 1.5GiB
  port: 28800-28899
  timeout_s: 3
  fetch: always
prefill:
  replicas: 3
  kv_port: 28000-28399
  max_num_seqs: 5
  max_num_batched_tokens: 96
  block_size: 32
  kv_cache_memory_bytes: 512MB
  tensor_parallel_size: 2
  threads: 4
  gpus: 0.25
  gpu_memory_utilization: 0.8
  async_scheduling: true
  env: {NCCL_DEBUG: INFO, OMP_NUM_THREADS: 2}
  resources: {prefill: 0.5}
  step_timeout_s: 60
  log_steps: true
decode:
  replicas: 2
  kv_port: 28400
  max_num_seqs: 24
  max_num_batched_tokens: 48
  block_size: 8
  kv_cache_memory_bytes: 1073741824
  tensor_parallel_size: 4
  threads: 8
  gpus: 1
  gpu_memory_utilization: 0.7
  async_scheduling: false
  env: {EMPTY: ""}
  resources: {decode: 1}
  step_timeout_s: 30
  log_steps: yes
  cudagraph_mode: NONE
  cudagraph_capture_sizes: [1, 2, 24]
  speculative_config: {method: suffix, num_speculative_tokens: 3}
