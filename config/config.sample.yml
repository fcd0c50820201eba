# Copy this file to config/config.yml and remove the "#" before each key that you want to set.
# The values shown are the defaults, or examples where there is none. Edits apply while the server
# runs. Relative paths start at this file's folder. `llm-server config check` names any mistake.

## --- Backends ---

## The engines. With only one, its keys may stand at the top level instead.
##   backend_url: The engine's address, with or without `/v1`.
##   concurrent_gens: Generations at once, across all nodes. Default: the engine's slots, else
##     learned.
##   mode: `vllm`, `llamacpp`, `ollama`, `sglang`, `tabbyapi`, `koboldcpp`, `transformers`,
##     `openai`, `vllm-legacy` or `oobabooga`. Default: detected.
##   api_key: The key that the engine wants.
##   name: A public label. Nodes that reach one engine by different URLs must give it one name.
##   context_size: In tokens. Default: what the engine reports.
##   model: Serve only this of the engine's models; for an engine that lists none, its name.
##   serve_as: The public name of its model, whatever the engine calls it. One name makes one pool.
##   swaps_models: The engine holds one model at a time. Default: true for those known to.
##   overflow_after: Makes it a paid API that takes only what has waited so many seconds. Needs
##     `serve_as`.
##   overflow_daily_tokens: Its budget for a UTC day. Default: none.
##   stream_url: oobabooga's websocket. Default: port 5005 beside port 5000, else the same port.
##   do_sample: For `transformers serve`: sample even when a request names no temperature.
#cluster:
#- backend_url: http://127.0.0.1:8000
#  concurrent_gens: 16

## For requests that name no model. Default: the one that had most slots at the first start.
#default_model: org/model

## Settings for each model, under its `serve_as` or the name that its engine reports.
##   kind: `chat`, `embedding` or `rerank`. Default: found out, else by the model's name.
##   base: Makes this entry a preset: that model, with these settings on top of its own.
##   aliases: Other names for the model, in a URL or a request.
##   defaults: Samplers, `reasoning_effort` and `chat_template_kwargs` for requests that name none.
##   forced: The same, but they replace the request's. The effort `none` switches thinking off.
##   system_prompt: Put before every chat's system message and every raw prompt.
#models:
#  org/model:
#    aliases:
#    - big
#    defaults:
#      temperature: 0.8

## Seconds to connect to an engine.
#connect_timeout: 5

## Seconds that an engine may take to begin.
#first_token_timeout: 120

## Seconds that an engine may take between tokens.
#silence_timeout: 30

## Seconds between health checks. A backend that is down is checked at least every second.
#probe_interval: 3

## --- Server ---

## Where to listen. `0.0.0.0` lets other machines in. Needs a restart.
#host: 127.0.0.1

## The port for every API and page. Needs a restart.
#port: 5000

## The address that members use, for invites and the Connect card.
#public_url: https://llm.example.org

## A Discord or Slack webhook that is told of outages.
#alert_webhook_url: https://example.org/hook

## Processes. Default: one per two cores, at most 4. Needs a reload.
#workers: 2

## Addresses or networks whose forwarding header is believed.
#trusted_proxies:
#- 127.0.0.0/8
#- ::1

## That header: `x-forwarded-for` or `cf-connecting-ip`.
#client_ip_header: x-forwarded-for

## Seconds that running replies get to finish after SIGTERM. Needs a reload.
#shutdown_grace: 30

## Seconds after which a silent process loses its slots. Give all nodes the same. Needs a reload.
#lease_timeout: 10

## `plain` or `json`.
#log_format: plain

## `debug`, `info`, `warning` or `error`. Requests are logged at `info`.
#log_level: info

## --- Storage ---

## Journals, the private Redis and the default database; one server at a time. Default: `llm-server`
## in the user's data folder. Needs a restart.
#data_dir: ../data

## An existing Redis or Valkey. Nodes that share one share the queue. Default: our own. Needs a
## restart.
#redis_url: redis://127.0.0.1:6379/0

## The SQLite file. Default: `llm-server.db` in `data_dir`. Needs a restart.
#database_path: ../data/llm-server.db

## Use MySQL or MariaDB instead of SQLite. Needs a restart.
##   host: The database server.
##   port: Its port.
##   username: A user who may create and alter tables.
##   password: That user's password.
##   database: An existing database.
##   tls: `required` refuses a server without TLS, and `verified` also checks its certificate and
##     name. Default: `verified` with `tls_ca`, else `preferred`.
##   tls_ca: The certificates to verify it with. Default: the system's.
#mysql:
#  host: 127.0.0.1
#  username: llm
#  password: '0123'
#  database: llm

## `false` keeps each request's row but none of its text.
#log_prompts: true

## Delete older rows; usage totals stay. Default: keep all.
#log_retention_days: 30

## Disk that each process may use for rows while the database is away.
#max_journal_bytes: 1GiB

## --- Access ---

## `true`: everyone needs a key. `false`: nobody does. Default: a caller needs one unless they are
## on a private network, or `tiers` has `anonymous`.
#auth_required: true

## Further web pages that may call without a key while `auth_required` is unset.
#allowed_origins:
#- https://chat.example.org

## `true` lets members share an engine's prefix cache, and so probe others' prompts.
#share_prompt_cache: false

## Limits for each member of a tier. `anonymous` is for callers without one, per address.
##   priority: Lower goes first. Default: 100 for a key, 9999 without one.
##   daily_tokens: Prompt and reply tokens per UTC day. Repeated prompt tokens count a tenth.
##   requests_per_minute: Requests in any 60 seconds.
##   simultaneous: Waiting plus running. Replaces the limit per address.
##   models: The only models that it may use. Default: all.
##   max_context: Tokens of prompt and reply together.
##   max_new_tokens: The longest reply, up to the server's own.
##   lent: Whether its prompts may go to lent GPUs. Default: those of members who have agreed.
##   overflow: Whether they may go to a paid API. Default: yes, unless `lent` is false.
#tiers:
#  member:
#    daily_tokens: 500000
#  anonymous:
#    models:
#    - org/model

## Lets members sign in with Discord or OpenID Connect.
##   provider: `discord` or `oidc`.
##   client_id: Of the application that you have registered there.
##   client_secret: Its secret.
##   issuer: For `oidc`, the provider's URL.
##   guild: For `discord`, the id of your server.
##   groups_claim: For `oidc`, the claim that lists a person's groups, such as `realm_access.roles`.
##   tiers: The tier for each role's id or group's name. The first that matches counts.
##   everyone: The tier for all others. Without it they are refused.
##   check_interval: Seconds between checks that a member still belongs.
#sign_in:
#  provider: discord
#  client_id: '1234'
#  client_secret: change-me
#  guild: '5678'
#  everyone: member

## Addresses or networks that are refused.
#blocked_addresses:
#- 203.0.113.0/24

## Waiting plus running. Unless you set it, it holds only for callers without a key, and a key may
## have 32. Keys of priority 0, or with a limit of their own, are exempt.
#simultaneous_requests_per_ip: 3

## Seconds that a request may wait for a slot.
#queue_timeout: 300

## Seconds of waiting after which a request may have a heavy user's reply paused. 0: never.
#preempt_after: 15

## The tokens that a lender earns for each one that their GPU serves. 0: none.
#lender_credit: 1

## Waiting requests per model, counting those of equal or better priority.
#max_queue_length: 10000

## Token counts that one address may ask of the engines. Cached ones are free.
#token_counts_per_minute: 1200

## --- Limits ---

## The longest reply, and the length of a chat reply that names none (512 for raw prompts).
#max_new_tokens: 8192

## Replies to one request: `n`, `best_of`, beams, prompts.
#max_choices: 8

## A body or a websocket frame.
#max_request_bytes: 32MiB

## Nesting in a request.
#max_json_depth: 64

## Commas and opening brackets in a request.
#max_json_values: 500000

## Messages in a chat.
#max_messages: 10000

## Texts to embed, or documents to rank, in a request.
#max_batch_inputs: 2048

## Stop strings in a request.
#max_stop_strings: 512

## Characters in a stop string.
#max_stop_length: 1024

## Characters in a text to be counted.
#max_token_count_length: 2000000

## Of one address's requests that a process is receiving or has in hand.
#max_address_bytes: 96MiB

## The same, for all addresses together.
#max_process_bytes: 640MiB

## To each process. Behind a trusted proxy, only websockets count.
#max_connections_per_ip: 256

## For each address and process. Further ones are 429s, counted in one row.
#refusals_per_minute: 500

## Seconds to send a request's headers, then its body.
#request_timeout: 60

## Seconds that a client may leave our output unread.
#send_timeout: 60

## Seconds that a websocket may stay unused.
#websocket_idle_timeout: 30

## --- APIs ---

## `false` refuses streamed requests.
#enable_streaming: true

## Send Kobold and ooba refusals as 200 replies, for clients that show nothing else.
#errors_as_text: false

## Drop the oldest turns to fit, instead of a 400.
#openai_silent_trim: false

## `false`: replies echo the model name that was asked for.
#openai_expose_our_model: true

## Hosts from which an engine may fetch images. `data:` URLs always work.
#allowed_media_hosts:
#- example.org

## --- Moderation ---

## Check requests before they take a slot.
#openai_moderation_enabled: false

## The whole endpoint.
#openai_moderation_url: https://api.openai.com/v1/moderations

## The key for that endpoint.
#openai_api_key: sk-...

## How many of the last messages are sent.
#openai_moderation_scan_last_n: 5

## `steer` tells the model to decline; `block` refuses, and covers raw prompts too.
#openai_moderation_action: steer

## Seconds after which `steer` serves a request unchecked, and `block` refuses it.
#openai_moderation_timeout: 3

## Whose policy the `steer` instruction names.
#openai_org_name: this community

## --- Status page ---

## The status page's title.
#title: llm-server

## Plain text shown under it.
#notice: Be kind. Prompts are logged.

## Name the members whose GPUs are connected.
#thank_lenders: true
