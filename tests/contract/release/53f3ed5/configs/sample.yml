cluster:
- backend_url: http://127.0.0.1:8000
  concurrent_gens: 16
default_model: org/model
models:
  org/model:
    aliases:
    - big
    defaults:
      temperature: 0.8
connect_timeout: 5
first_token_timeout: 120
silence_timeout: 30
probe_interval: 3
host: 127.0.0.1
port: 5000
public_url: https://llm.example.org
alert_webhook_url: https://example.org/hook
workers: 2
trusted_proxies:
- 127.0.0.0/8
- ::1
client_ip_header: x-forwarded-for
shutdown_grace: 30
lease_timeout: 10
log_format: plain
log_level: info
data_dir: ../data
redis_url: redis://127.0.0.1:6379/0
database_path: ../data/llm-server.db
mysql:
  host: 127.0.0.1
  username: llm
  password: '0123'
  database: llm
log_prompts: true
log_retention_days: 30
max_journal_bytes: 1GiB
auth_required: false
tiers:
  member:
    daily_tokens: 500000
  anonymous:
    models:
    - org/model
blocked_addresses:
- 203.0.113.0/24
simultaneous_requests_per_ip: 3
queue_timeout: 300
preempt_after: 15
max_queue_length: 10000
token_counts_per_minute: 1200
max_new_tokens: 8192
max_choices: 8
max_request_bytes: 32MiB
max_json_depth: 64
max_json_values: 500000
max_messages: 10000
max_batch_inputs: 2048
max_stop_strings: 512
max_stop_length: 1024
max_token_count_length: 2000000
max_address_bytes: 96MiB
max_process_bytes: 640MiB
max_connections_per_ip: 256
refusals_per_minute: 500
request_timeout: 60
send_timeout: 60
websocket_idle_timeout: 30
enable_streaming: true
errors_as_text: false
openai_silent_trim: false
openai_expose_our_model: true
allowed_media_hosts:
- example.org
openai_moderation_enabled: false
openai_moderation_url: https://api.openai.com/v1/moderations
openai_api_key: sk-...
openai_moderation_scan_last_n: 5
openai_moderation_action: steer
openai_moderation_timeout: 3
openai_org_name: this community
title: llm-server
notice: Be kind. Prompts are logged.
thank_lenders: true
