backend_url: http://gpu.example:8080
mode: llamacpp
concurrent_gens: 2
api_key: not-a-real-key
context_size: 2048
