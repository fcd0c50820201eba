cluster:
- backend_url: HTTP://GPU-1.example:80/v1/
  concurrent_gens: 3
  mode: vLLM
  api_key: not-a-real-key
  name: first
  context_size: 4096
  model: org/big
  swaps_models: no
- backend_url: gpu-2.example:5000
  mode: oobabooga
  stream_url: ws://gpu-2.example:5005/api/v1/stream
- backend_url: https://gpu-3.example/v1/chat/completions
  mode: openai
  do_sample: yes
- gpu-4.example:8080
- backend_url: https://paid.example/v1
  api_key: ${PINNED_KEY}
  model: their-big
  serve_as: org/big
  overflow_after: 20
  overflow_daily_tokens: 2000000
default_model: org/big
models:
  org/big:
    aliases: big, large
    defaults: {temp: 0.7, rep_pen: 1.1, banned_strings: [shivers]}
    forced: {top_k: 40}
    system_prompt: Be brief.
  org/vectors: {kind: Embedding}
connect_timeout: 2.5
first_token_timeout: 90
silence_timeout: 20
probe_interval: 7
host: 0.0.0.0
port: 5123
public_url: https://llm.example/guild/
alert_webhook_url: https://hooks.example/guild
workers: 3
trusted_proxies: 192.0.2.7/24, 2001:db8::1
client_ip_header: CF-Connecting-IP
shutdown_grace: 0
lease_timeout: 25
log_format: JSON
log_level: warning
data_dir: state
redis_url: rediss://redis.example:6380/2
database_path: ../elsewhere/log.db
mysql: {host: sql.example, port: 3307, username: llm, password: 0123, database: llm}
log_prompts: no
log_retention_days: 7.5
max_journal_bytes: 200MB
auth_required: true
tiers:
  member:
    priority: 50
    daily_tokens: 500000
    requests_per_minute: 20
    simultaneous: 4
    models: big, org/vectors
    max_context: 2048
    max_new_tokens: 500
    lent: no
    overflow: yes
  anonymous: {requests_per_minute: 5, models: [org/big]}
blocked_addresses: [203.0.113.0/24, 198.51.100.9]
simultaneous_requests_per_ip: 2
queue_timeout: 45
preempt_after: 0
max_queue_length: 0
token_counts_per_minute: 60
max_new_tokens: 1000
max_choices: 4
max_request_bytes: 2MiB
max_json_depth: 32
max_json_values: 9000
max_messages: 300
max_batch_inputs: 64
max_stop_strings: 20
max_stop_length: 80
max_token_count_length: 50000
max_address_bytes: 8MiB
max_process_bytes: 100MB
max_connections_per_ip: 32
refusals_per_minute: 50
request_timeout: 15
send_timeout: 25
websocket_idle_timeout: 10
enable_streaming: false
errors_as_text: true
openai_silent_trim: true
openai_expose_our_model: false
allowed_media_hosts: images.example
openai_moderation_enabled: true
openai_moderation_url: https://moderation.example/v1/moderations
openai_api_key: not-a-real-key-either
openai_moderation_scan_last_n: 2
openai_moderation_action: Block
openai_moderation_timeout: 1.5
openai_org_name: the guild
title: Café 🦙
notice: |
  Be kind.
  Prompts are not logged.
thank_lenders: false
