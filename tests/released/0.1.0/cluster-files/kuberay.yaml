version: 1
name: kvbaton
model: Qwen/Qwen3-8B
backend: triton
max_model_len: 16384
router: {host: 0.0.0.0, port: 8000}
ray: {address: "localhost:6379", wait_s: 1800}
prefill: {replicas: 2, gpus: 1, resources: {prefill: 1}}
decode: {replicas: 1, gpus: 1, resources: {decode: 1}}
