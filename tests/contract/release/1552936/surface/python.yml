# Written by scripts/pin_release.py.
llm_server: {}
llm_server.app:
  create_app: (services)
llm_server.cli:
  cli: value
  serve: value
  config_group: value
  check: value
  sample: value
  main: (arguments=...)
llm_server.cluster: {}
llm_server.cluster.backend:
  DEFAULT_SLOTS: value
  NoAnswer:
    bases: ['llm_server.llm.failures:BackendError']
    call: (message, detail=..., status=...)
  answered_within: (seconds)
  Backend:
    call: (settings, label, connect_timeout)
    attributes: [slots, models, state]
    methods:
      context_size: (model)
      probe: ()
      note_failure: (error)
      note_success: (tokens, seconds)
      pardon: ()
llm_server.cluster.cluster:
  Cluster:
    call: (settings)
    attributes: [can_serve]
    methods:
      configure: (settings)
      set_drained: (backend_ids)
      update: ()
      find: (name)
      default: (allowed=...)
      unknown_model: ()
      unavailable: ()
llm_server.cluster.model:
  RECHECK_SECONDS: value
  Model:
    call: (name, settings, backends)
    attributes: [name, settings, backends, slots, context_size]
    methods:
      usable: (accepts=...)
      unavailable: ()
  why_not: (backends)
llm_server.cluster.placement:
  conversation_marks: (client, generation)
llm_server.cluster.tokenizer:
  Tokenizer:
    call: ()
    methods:
      tokenize: (model, text, before_asking)
      count_prompt: (model, generation)
llm_server.commands: {}
llm_server.commands.common:
  config_option: value
  format_option: value
  database_of: (config)
  show: (columns, rows, output)
llm_server.commands.tokens:
  token: value
  add: value
  list_keys: value
  edit: value
  revoke: value
llm_server.commands.usage:
  usage: value
llm_server.config: {}
llm_server.config.document:
  KeyPath: value
  Document:
    call: (text=..., values=..., lines=..., mistakes=...)
    attributes: [text, values, lines, mistakes]
    methods:
      line_of: (path)
  read_document: (content)
  read_value: (text)
llm_server.config.live:
  SETTLE_SECONDS: value
  LiveConfig:
    call: (source)
    methods:
      refresh: (settle=..., *, quietly=...)
llm_server.config.loading:
  DEFAULT_FILE: value
  ENV_PREFIX: value
  ConfigSource:
    call: (path=..., flags=..., launched=..., optional=...)
    attributes: [path, flags, launched, optional]
    methods:
      find: static (path=...)
      read: ()
      load: (content=...)
llm_server.config.reference:
  sample_config: ()
  reference_tables: ()
  as_read: (settings)
llm_server.config.schema:
  Mode: value
  NEEDS_RESTART: value
  ungrouped: (value)
  BackendUrl: value
  ApiKey: value
  Count: value
  Size: value
  Seconds: value
  Port: value
  Names: value
  Networks: value
  setting: (default, description, example=..., group=...)
  Section:
    call: ()
  BackendSettings:
    bases: ['llm_server.config.schema:Section']
    call: (*, backend_url)
    attributes: [backend_url, concurrent_gens, mode, api_key, name, context_size, model, stream_url, do_sample,
      address, id]
  SamplerSettings:
    bases: ['llm_server.sampling:Samplers']
    call: ()
    attributes: [values]
  ModelSettings:
    bases: ['llm_server.config.schema:Section']
    call: ()
    attributes: [aliases, defaults, forced, system_prompt]
  MySQLSettings:
    bases: ['llm_server.config.schema:Section']
    call: (*, username, database)
    attributes: [host, port, username, password, database]
  Settings:
    bases: ['llm_server.config.schema:Section']
    call: ()
    attributes: [cluster, default_model, models, connect_timeout, first_token_timeout, silence_timeout,
      host, port, workers, trusted_proxies, client_ip_header, shutdown_grace, log_format, log_level, data_dir,
      redis_url, database_path, mysql, log_prompts, log_retention_days, max_journal_bytes, auth_required,
      blocked_addresses, simultaneous_requests_per_ip, queue_timeout, max_queue_length, token_counts_per_minute,
      max_new_tokens, max_choices, max_request_bytes, max_json_depth, max_json_values, max_messages, max_stop_strings,
      max_stop_length, max_token_count_length, request_timeout, send_timeout, websocket_idle_timeout,
      enable_streaming, errors_as_text, openai_silent_trim, openai_expose_our_model, allowed_media_hosts,
      openai_moderation_enabled, openai_moderation_url, openai_api_key, openai_moderation_scan_last_n,
      openai_moderation_action, openai_moderation_timeout, openai_org_name, title, notice]
llm_server.database: {}
llm_server.database.browsing:
  MOST_SEARCHED: value
  MOST_TIMED: value
  Outcome: value
  LogFilter:
    call: ()
    attributes: [token, ip, model, outcome, since, until, cursor, limit]
  list_requests: (connection, wanted)
  load_request: (connection, request_id)
  timings: (connection, since)
  last_day: (connection)
llm_server.database.connection:
  DatabaseError:
    bases: ['llm_server.errors:Unavailable']
    call: (cause)
  Database:
    call: (settings)
    methods:
      run: (work, *args, **kwargs)
      close: ()
  DatabaseThread:
    call: (settings)
    methods:
      run: (work, *args, **kwargs)
  upsert: (connection, table, rows, merge)
llm_server.database.drains:
  load_drained: (connection)
  set_drained: (connection, backend_id, drained)
llm_server.database.journal:
  Segment:
    call: (path, descriptor)
    methods:
      append: (line)
      batches: ()
      delete: ()
  Journal:
    call: (folder)
    methods:
      append: (row, max_bytes)
      unwritten: ()
      adopt_orphans: ()
      backlog_bytes: ()
llm_server.database.keys:
  DEFAULT_PRIORITY: value
  KEYLESS_PRIORITY: value
  MAX_PRIORITY: value
  Limit: value
  Key:
    call: (id, name, priority, max_uses, daily_tokens, requests_per_minute, simultaneous, models, expires_at,
      moderated, admin, revoked, created_at)
    attributes: [id, name, priority, max_uses, daily_tokens, requests_per_minute, simultaneous, models,
      expires_at, moderated, admin, revoked, created_at, state]
    methods:
      describe: ()
  KeyChanges:
    call: ()
    attributes: [name, priority, max_uses, daily_tokens, requests_per_minute, simultaneous, models, expires_at,
      moderated, admin, revoked]
    methods:
      columns: ()
  load_keys: (connection)
  issue_key: (connection, changes)
  edit_key: (connection, reference, changes)
llm_server.database.migrations:
  latest_revision: ()
  open_database: (settings)
  migrate: (connection)
llm_server.database.migrations.versions: {}
llm_server.database.request_log:
  TEXT_COLUMNS: value
  insert_rows: (connection, rows)
  prune: (connection, before)
llm_server.database.sessions:
  SESSION_SECONDS: value
  may_administer: (key)
  has_admin: (connection)
  begin_session: (connection, key_id)
  session_key: (connection, cookie)
  end_session: (connection, cookie)
  end_sessions_of: (connection, key_id)
llm_server.database.tables:
  metadata: value
  LongText: value
  RowId: value
  MYSQL_OPTIONS: value
  prompts: value
  token_auth: value
  daily_usage: value
  hourly_load: value
  visitors: value
  drained_backends: value
  admin_sessions: value
llm_server.database.usage:
  HOUR: value
  DAY: value
  Totals:
    call: (uses=..., tokens_today=...)
    attributes: [uses, tokens_today]
  day_of: (timestamp)
  add_usage: (connection, rows)
  key_totals: (connection, key_ids=...)
  last_minute: (connection, key_id)
  usage_report: (connection, by, since=..., key_id=...)
  active_users: (connection)
  forget_old_activity: (connection)
llm_server.deadlines:
  give_up_after: (seconds)
  wait_until: (condition, seconds)
  let_others_run: ()
llm_server.errors:
  SetupError:
    bases: ['builtins:Exception']
  ServerError:
    bases: ['builtins:Exception']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code, outcome]
  InternalError:
    bases: ['llm_server.errors:ServerError']
    call: ()
    attributes: [outcome]
  InvalidRequest:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  ContextTooLong:
    bases: ['llm_server.errors:InvalidRequest']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [code]
  Flagged:
    bases: ['llm_server.errors:InvalidRequest']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [code]
  Unauthorized:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  Forbidden:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  NotFound:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  RequestTimeout:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  TooLarge:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  TooManyRequests:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, limit, retry_after)
    attributes: [status, code]
  Unavailable:
    bases: ['llm_server.errors:ServerError']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [status, code]
  GenerationFailed:
    bases: ['llm_server.errors:Unavailable']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [code, outcome]
  Cancelled:
    bases: ['llm_server.errors:Unavailable']
    call: (message, *, code=..., field=..., retry_after=...)
    attributes: [code, outcome]
  Aborted:
    bases: ['llm_server.errors:Cancelled']
    call: ()
  ClientLeft:
    bases: ['llm_server.errors:Cancelled']
    call: ()
    attributes: [status]
llm_server.folders:
  scratch_folder: (data_dir)
llm_server.generation:
  Json: value
  Generation:
    call: (prompt=..., memory=..., messages=..., batch=..., model=..., max_tokens=..., n=..., stop=...,
      samplers=..., options=..., context_limit=..., trim=...)
    attributes: [prompt, memory, messages, batch, model, max_tokens, n, stop, samplers, options, context_limit,
      trim, choices]
    methods:
      texts: ()
  message_text: (message)
  Delta:
    call: (text, index=..., extra=..., logprobs=..., finish_reason=..., usage=...)
    attributes: [text, index, extra, logprobs, finish_reason, usage]
  Queued:
    call: (position, wait)
    attributes: [position, wait]
  Working:
    call: ()
  Choice:
    call: (index, text, finish_reason, extra, logprobs)
    attributes: [index, text, finish_reason, extra, logprobs]
  Finished:
    call: (choices, usage)
    attributes: [choices, usage]
  Failed:
    call: (error)
    attributes: [error]
  Event: value
llm_server.llm: {}
llm_server.llm.base:
  Deltas: value
  EngineInfo:
    call: (contexts, slots=...)
    attributes: [contexts, slots]
  LLMBackend:
    call: (settings, transport)
    abstract: [generate, probe]
    attributes: [mode, rules]
    methods:
      probe: ()
      generate: (generation)
      tokenize: (model, text)
      count_prompt: (generation)
      enforces: (stop)
      can_continue: (generation)
llm_server.llm.detection:
  BACKENDS: value
  connect: (settings, transport)
llm_server.llm.failures:
  MALFORMED: value
  BackendError:
    bases: ['builtins:Exception']
    call: (message, detail=..., status=...)
    attributes: [worth_retrying]
    methods:
      in_full: ()
  Unreachable:
    bases: ['llm_server.llm.failures:BackendError']
    call: (message, detail=..., status=...)
  EngineRefusal:
    bases: ['llm_server.errors:InvalidRequest']
    call: (message, *, code=..., field=..., retry_after=...)
  NoChatTemplate:
    bases: ['llm_server.llm.failures:EngineRefusal']
    call: ()
  failure: (status, body, secrets)
llm_server.llm.fitting:
  Counter: value
  DEFAULT_REPLY_TOKENS: value
  estimate_tokens: (generation)
  fit: (generation, context, count, reserve)
  shortened: (generation)
llm_server.llm.framing:
  MAX_RECORD_BYTES: value
  lines: (chunks)
  sse_events: (chunks)
  json_records: (chunks)
  parse: (record)
llm_server.llm.llamacpp:
  LlamaCppBackend:
    bases: ['llm_server.llm.openai:OpenAIBackend']
    call: (settings, transport)
    attributes: [mode, rules, max_stop_strings, options]
    methods:
      probe: ()
      tokenize: (model, text)
      count_prompt: (generation)
      request_body: (generation)
      generate: (generation)
llm_server.llm.oobabooga:
  OobaboogaBackend:
    bases: ['llm_server.llm.prompt_only:PromptOnlyBackend']
    call: (settings, transport)
    attributes: [mode, rules]
    methods:
      probe: ()
      tokenize: (model, text)
      pieces: (body, max_tokens)
llm_server.llm.openai:
  OpenAIBackend:
    bases: ['llm_server.llm.base:LLMBackend']
    call: (settings, transport)
    attributes: [mode, rules, max_stop_strings, stream_options, options]
    methods:
      probe: ()
      enforces: (stop)
      can_continue: (generation)
      generate: (generation)
      route: (generation)
      request_body: (generation)
  delta_of: (choice, usage)
llm_server.llm.prompt_only:
  Pieces: value
  PromptOnlyBackend:
    bases: ['llm_server.llm.base:LLMBackend']
    call: (settings, transport)
    abstract: [pieces, probe]
    methods:
      pieces: (body, max_tokens)
      count_prompt: (generation)
      generate: (generation)
llm_server.llm.prompts:
  flattened: (generation)
  with_system_text: (generation, text, *, last=...)
  continued: (generation, text)
  without_media: (generation)
llm_server.llm.stop_strings:
  StopFilter:
    call: (stops)
    methods:
      feed: (text)
      flush: ()
llm_server.llm.streaming:
  Unanswered:
    bases: ['llm_server.llm.failures:BackendError']
    call: ()
  StreamingConnection:
    call: (url, connect_timeout)
    methods:
      exchange: (request)
      close: ()
  dechunked: (data, receive)
  ca_bundle: ()
llm_server.llm.transport:
  Transport:
    call: (settings, connect_timeout)
    methods:
      call: (path, body=...)
      stream: (path, body)
      failure: (status, body)
llm_server.llm.vllm:
  VLLMBackend:
    bases: ['llm_server.llm.openai:OpenAIBackend']
    call: (settings, transport)
    attributes: [mode, rules, stream_options, options]
    methods:
      probe: ()
      tokenize: (model, text)
      count_prompt: (generation)
      generate: (generation)
      request_body: (generation)
llm_server.llm.vllm_legacy:
  LegacyVLLMBackend:
    bases: ['llm_server.llm.prompt_only:PromptOnlyBackend']
    call: (settings, transport)
    attributes: [mode, rules]
    methods:
      probe: ()
      pieces: (body, max_tokens)
llm_server.logs:
  configure_logging: (settings)
llm_server.metrics:
  Gauge:
    call: (name, text, label, samples)
    attributes: [name, text, label, samples]
  Metrics:
    call: (folder)
    methods:
      count_request: (row)
      count_failover: (model)
      count_dropped_row: ()
      render: (gauges)
llm_server.queue: {}
llm_server.queue.connection:
  TIMEOUT_SECONDS: value
  QueueUnavailable:
    bases: ['builtins:Exception']
  Script:
    call: (name)
  Connections:
    call: (url)
    methods:
      run: (script, *arguments)
      execute: (*command)
llm_server.queue.priority_queue:
  BEAT_SECONDS: value
  LEASE_SECONDS: value
  GRACE_SECONDS: value
  Verdict:
    call: (name, detail=..., arrival=...)
    attributes: [name, detail, arrival]
  PriorityQueue:
    call: (url, lease=..., grace=...)
    methods:
      admit: (ticket, limits, today=...)
      release: (ticket_id, release)
      beat: (pace, list_tickets=...)
      restore: (tickets=..., charges=..., *, first_start=...)
      leave: ()
      settle: (today, entries)
      survey: (backends, *, positions=...)
      post: (message, to=...)
      receive: ()
      throttle: (name, limit, window)
llm_server.queue.survey:
  Pace:
    call: (requests=..., seconds=..., tokens=...)
    attributes: [requests, seconds, tokens, seconds_per_request, tokens_per_second]
  Survey:
    call: (processing=..., running=..., waiting=..., pace=..., positions=...)
    attributes: [processing, running, waiting, pace, positions]
    methods:
      parse: static (backends, answer)
      wait: (model, position, slots)
  pairs: (flat)
llm_server.queue.ticket:
  UNLIMITED: value
  Capacity: value
  Ticket:
    call: (id, request, owner, model, priority, client, holder, key=..., cost=..., marks=..., replaces=...,
      backends=..., lane=..., arrival=..., backend=...)
    attributes: [id, request, owner, model, priority, client, holder, key, cost, marks, replaces, backends,
      lane, arrival, backend]
    methods:
      aim_at: (backends)
  Limits:
    call: (waiting, held=..., uses=..., daily_tokens=..., per_minute=..., reserve=...)
    attributes: [waiting, held, uses, daily_tokens, per_minute, reserve]
  Release:
    call: (cost=..., tokens=...)
    attributes: [cost, tokens]
  cost_of: (prompt_tokens, output_tokens)
llm_server.routes: {}
llm_server.routes.admin: {}
llm_server.routes.admin.access:
  admin_key: (secret)
llm_server.routes.admin.actions:
  Period:
    call: ()
    attributes: [days]
  query: ()
  live: ()
  cancel: (request_id)
  backends: ()
  drain: (reference, drained)
  keys: ()
  key_names: ()
  one_key: (key_id)
  create_key: (changes)
  change_key: (key_id, changes)
  usage: ()
  requests: ()
  one_request: (request_id)
llm_server.routes.admin.api:
  blueprint: value
  BackendChanges:
    call: (*, drained)
    attributes: [drained]
  require_admin: ()
  keep_private: (response)
  live: ()
  cancel: (request_id)
  backends: ()
  drain: (name)
  keys: ()
  create_key: ()
  one_key: (key_id)
  change_key: (key_id)
  revoke_key: (key_id)
  usage: ()
  requests: ()
  one_request: (request_id)
llm_server.routes.body:
  read_body: (environ, settings)
  too_large: (limit)
  parse_object: (content, settings)
  validated: (fields, body)
llm_server.routes.callers:
  Address: value
  Network: value
  Addresses:
    call: ()
    methods:
      caller: (environ, settings)
      refuse_if_blocked: (caller, settings)
  addresses: ()
  offered_keys: (environ)
  authenticate: (caller, secrets, services, required)
  storable_headers: (environ, secrets)
  storable_url: (environ, secrets)
llm_server.routes.client_socket:
  SOCKET: value
  ClientSocket:
    call: (environ)
    methods:
      offer: (data)
      sendall: (data=...)
      watch: (on_close)
      stop_watching: ()
  hang_up: (client)
llm_server.routes.context:
  services: ()
  json_response: (body, status=...)
  error_body: (error)
  error_response: (error, body=...)
llm_server.routes.fields:
  Stops: value
  GenerationFields:
    bases: ['llm_server.sampling:Samplers']
    call: ()
    attributes: [model, max_tokens, stop, stop_sequence, stopping_strings]
    methods:
      generation: (settings)
  at_most: (limit, count, what, field)
llm_server.routes.kobold:
  blueprint: value
  generate: ()
  generate_stream: ()
  check: ()
  abort: ()
  model: ()
  api_version: ()
  koboldcpp_version: ()
  context_length: ()
  reply_length: ()
llm_server.routes.kobold.handler:
  GenkeyFields:
    call: ()
    attributes: [genkey]
  KoboldFields:
    bases: ['llm_server.routes.fields:GenerationFields', 'llm_server.routes.kobold.handler:GenkeyFields']
    call: (*, prompt)
    attributes: [prompt, memory, max_context_length]
  KoboldHandler:
    bases: ['llm_server.routes.request_handler:RequestHandler']
    call: ()
    attributes: [api]
    methods:
      parse: (body)
      render: (result)
      render_error: (error)
      render_event: (event)
      as_text: (error)
  KoboldStreamHandler:
    bases: ['llm_server.routes.kobold.handler:KoboldHandler']
    call: ()
    attributes: [api, streaming]
llm_server.routes.openai:
  blueprint: value
  chat: ()
  completions: ()
  models: ()
  one_model: (name)
llm_server.routes.openai.chat:
  ChatFields:
    bases: ['llm_server.routes.openai.handler:OpenAIFields']
    call: (*, messages)
    attributes: [messages, tools, tool_choice, parallel_tool_calls, logprobs, top_logprobs, reasoning_effort,
      include_reasoning, thinking_token_budget, continue_final_message, add_generation_prompt, chat_template_kwargs]
    methods:
      generation: (settings)
  ChatHandler:
    bases: ['llm_server.routes.openai.handler:OpenAIHandler']
    call: ()
    attributes: [api, id_prefix, reply_object, chunk_object]
    methods:
      parse: (body)
      render_choice: (choice)
      render_event: (event)
      render_delta: (delta)
llm_server.routes.openai.completions:
  TokenIds: value
  CompletionFields:
    bases: ['llm_server.routes.openai.handler:OpenAIFields']
    call: (*, prompt)
    attributes: [prompt, logprobs, echo, suffix]
    methods:
      generation: (settings)
  CompletionHandler:
    bases: ['llm_server.routes.openai.handler:OpenAIHandler']
    call: ()
    attributes: [api, id_prefix, reply_object, chunk_object]
    methods:
      parse: (body)
      render_choice: (choice)
      render_delta: (delta)
llm_server.routes.openai.handler:
  MOST_LOGPROBS: value
  StreamOptions:
    call: ()
    attributes: [include_usage]
  OpenAIFields:
    bases: ['llm_server.routes.fields:GenerationFields']
    call: ()
    attributes: [stream, stream_options, n, best_of, response_format, structured_outputs, json_schema,
      allowed_token_ids]
    methods:
      generation: (settings)
      given: (*names)
  OpenAIHandler:
    bases: ['llm_server.routes.request_handler:RequestHandler']
    call: ()
    abstract: [parse, render_choice, render_delta]
    attributes: [id_prefix, reply_object, chunk_object, ignores_unknown_model]
    methods:
      render_choice: (choice)
      render_delta: (delta)
      generation_of: (fields)
      render: (result)
      render_event: (event)
      success_headers: ()
      render_error: (error)
llm_server.routes.openai.messages:
  Link:
    attributes: [url, detail]
  Audio:
    attributes: [data, format]
  Media: value
  Part:
    attributes: [type, text, refusal, image_url, audio_url, video_url, input_audio]
  Message:
    attributes: [role, content, name, tool_calls, tool_call_id, reasoning, reasoning_content]
  for_engine: (message, settings)
llm_server.routes.openapi:
  blueprint: value
  Operation:
    call: (replies, refusals=..., request=..., others=...)
    attributes: [replies, refusals, request, others]
  document: ()
llm_server.routes.operations:
  blueprint: value
  health: ()
  stats: ()
  usage: ()
  metrics: ()
llm_server.routes.pages:
  blueprint: value
  add_pages: (app)
llm_server.routes.pages.admin:
  blueprint: value
  require_admin: ()
  sign_in: ()
  sign_out: ()
  live: ()
  activity: ()
  cancel: ()
  drain: ()
  keys: ()
  new_key: ()
  edit_key: (key_id)
  revoke_key: (key_id, action)
  usage: ()
  requests: ()
  one_request: (request_id)
llm_server.routes.pages.charts:
  Column:
    call: (x, width, height, labelled)
    attributes: [x, width, height, labelled]
  Chart:
    call: (top, columns)
    attributes: [top, columns]
  columns: (values)
llm_server.routes.pages.formats:
  number: (value)
  compact: (value)
  duration: (seconds)
  moment: (timestamp, form=...)
  json: (value)
  FILTERS: value
llm_server.routes.pages.origin:
  Origin:
    call: (scheme, host, root)
    attributes: [scheme, host, root, url]
  public_origin: ()
llm_server.routes.pages.rendering:
  page: (template, error=..., /, **values)
  error_page: (error)
  wants_page: ()
llm_server.routes.pages.session:
  signed_in_key: ()
  sign_in: (response, key)
  sign_out: (response)
  csrf_token: ()
  read_form: ()
  check_csrf_token: ()
llm_server.routes.pages.status:
  blueprint: value
  status: ()
  figures: ()
  load: ()
llm_server.routes.paths:
  PREFIX: value
  PATH_KEY: value
  PrefixedRoutes:
    call: (app, routes)
    methods:
      __call__: (environ, start_response)
  model_in_url: (environ, cluster)
  addressed_model: (environ, cluster, asked=...)
llm_server.routes.request_handler:
  RequestHandler:
    call: ()
    abstract: [parse, render, render_error, render_event]
    attributes: [api, heartbeat, ignores_unknown_model, streaming]
    methods:
      parse: (body)
      render: (result)
      render_error: (error)
      render_event: (event)
      success_headers: ()
      handle: ()
      abandon: ()
      submit: ()
      read: ()
llm_server.routes.token_counts:
  blueprint: value
  CountFields:
    call: ()
    attributes: [prompt, model]
  kobold_count: ()
  vllm_count: ()
  ooba_count: ()
  old_ooba_count: ()
llm_server.routes.v1:
  blueprint: value
  prepare_websocket: ()
  stream: value
  not_a_websocket: ()
  model_info: ()
llm_server.routes.v1.handler:
  OobaHandler:
    bases: ['llm_server.routes.kobold.handler:KoboldHandler']
    call: (websocket, frame)
    attributes: [api, heartbeat, streaming]
    methods:
      read: ()
      serve: ()
llm_server.routes.v1.websocket:
  SafeSocket:
    bases: ['llm_server.routes.client_socket:ClientSocket']
    call: (environ, send_timeout)
    methods:
      on_close: (callback)
      recv: (size)
      close: ()
      shutdown: ()
  is_handshake: (environ)
  frames: (websocket, services)
  close: (websocket)
llm_server.runtime: {}
llm_server.runtime.companion:
  die_with_parent: (by)
  Companion:
    call: (command, folder=..., environment=..., show_stdout=...)
    attributes: [is_running]
    methods:
      start: ()
      stop: ()
llm_server.runtime.hosted:
  hosted_app: ()
llm_server.runtime.launched_engine:
  EnginePlan:
    call: (model)
    attributes: [backend]
  LaunchedEngine:
    bases: ['llm_server.runtime.companion:Companion']
    call: (plan)
    methods:
      look_after: ()
  engine_venv: (extra)
llm_server.runtime.master:
  Application:
    call: (config, redis_url, started, options)
    methods:
      load_config: ()
      load: ()
  Master:
    call: (app, companions)
    methods:
      manage_workers: ()
      spawn_worker: ()
      handle_hup: ()
      handle_usr2: ()
llm_server.runtime.node:
  serve: (source, model=...)
llm_server.runtime.private_redis:
  PrivateRedis:
    bases: ['llm_server.runtime.companion:Companion']
    call: (data_dir)
    methods:
      start: ()
      wait_until_ready: ()
      look_after: ()
llm_server.runtime.worker:
  Worker:
    methods:
      init_process: ()
      run: ()
      timeout_ctx: ()
      handle_request: (listener, request, client, peer)
      handle_exit: (*_)
      handle_quit: (*_)
llm_server.sampling:
  INT32: value
  INT64: value
  FAIL_FAST: value
  Number: value
  Whole: value
  FEW: value
  Wholes: value
  Strings: value
  named: (*names)
  Samplers:
    call: ()
    attributes: [temperature, top_p, top_k, min_p, top_a, typical_p, tfs, top_n_sigma, epsilon_cutoff,
      eta_cutoff, repetition_penalty, repetition_range, encoder_repetition_penalty, no_repeat_ngram_size,
      presence_penalty, frequency_penalty, mirostat, mirostat_tau, mirostat_eta, dynatemp_range, dynatemp_exponent,
      xtc_probability, xtc_threshold, dry_multiplier, dry_base, dry_allowed_length, dry_penalty_last_n,
      dry_sequence_breakers, min_keep, penalty_alpha, guidance_scale, negative_prompt, num_beams, length_penalty,
      early_stopping, do_sample, seed, min_tokens, ignore_eos, add_bos_token, skip_special_tokens, spaces_between_special_tokens,
      stop_token_ids, logit_bias, custom_token_bans, banned_strings, grammar]
    methods:
      chosen: ()
  SAMPLER_NAMES: value
  Rule:
    call: (low=..., high=..., name=...)
    attributes: [low, high, name]
  Rules: value
  OPENAI: value
  VLLM: value
  LLAMACPP: value
  VLLM_LEGACY: value
  OOBABOOGA: value
  translate: (samplers, rules)
llm_server.secrecy:
  KEY_PREFIX: value
  REDACTED: value
  new_key: ()
  digest: (secret)
  without_issued_keys: (text)
  without_keys: (text)
llm_server.services:
  Services:
    call: (config, redis_url, started=...)
    attributes: [settings]
    methods:
      start: ()
      drain: (grace)
      stop: ()
llm_server.workers: {}
llm_server.workers.admission:
  holder_of: (caller)
  limits_of: (caller, settings)
  too_many_at_once: (limit, retry_after)
  refusal: (verdict, limits, next_end, next_place)
llm_server.workers.directory:
  Directory:
    call: (database, cluster)
    methods:
      refresh: ()
      find_key: (secret)
  check_key: (key, *, sent, required)
llm_server.workers.dispatcher:
  RETRY_SECONDS: value
  queue_unavailable: ()
  Claim:
    call: (job, ticket, candidates, decided=..., moved=...)
    attributes: [job, ticket, candidates, decided, moved]
  Dispatcher:
    call: (queue, quotas)
    methods:
      admit: (claim, limits)
      grant: (ticket_id, backend)
      release: (ticket_id, release)
      lost: (error)
      listen: (on_message)
llm_server.workers.health:
  HealthChecker:
    call: (cluster)
    methods:
      probe_due: ()
llm_server.workers.heartbeat:
  Heartbeat:
    call: (dispatcher, quotas, cluster)
    methods:
      note_pace: (model, seconds, tokens)
      wait_and_beat: ()
      beat: ()
llm_server.workers.inference:
  Workshop:
    call: (config, cluster, preparer, dispatcher, heartbeat, quotas, recorder, metrics)
    attributes: [config, cluster, preparer, dispatcher, heartbeat, quotas, recorder, metrics]
  InferenceWorker:
    call: (shop, job, model)
    methods:
      run: ()
llm_server.workers.job:
  Shortcut: value
  Caller:
    call: (address, network, key=...)
    attributes: [address, network, key, client, priority]
    methods:
      scope: (genkey)
  Interrupted:
    bases: ['builtins:BaseException']
  Job:
    call: (api, caller, url, headers, id=..., received=..., generation=..., model=..., genkey=..., heartbeat=...,
      reply=..., cancellation=..., ended=..., position=..., expected_start=..., estimated_wait=..., queue_time=...,
      started=..., backend_label=..., backend_url=..., backend_status=..., deadline=...)
    attributes: [api, caller, url, headers, id, received, generation, model, genkey, heartbeat, reply,
      cancellation, ended, position, expected_start, estimated_wait, queue_time, started, backend_label,
      backend_url, backend_status, deadline]
    methods:
      emit: (event)
      end: (event)
      take_events: (shortcut=...)
      cancel: (reason)
      tick: (now)
      interruptible: ()
  as_server_error: (problem, job)
llm_server.workers.jobs:
  shutting_down: ()
  Jobs:
    call: (shop)
    methods:
      __len__: ()
      submit: (job, model)
      tick: ()
      close: (should_stop)
      answer: (question)
llm_server.workers.log_writer:
  LogWriter:
    call: (config, journal, quotas)
    methods:
      flush: ()
      recover: ()
      prune: ()
llm_server.workers.moderator:
  Moderator:
    call: ()
    methods:
      applies: (caller, generation, settings)
      moderate: (generation, settings)
llm_server.workers.preparation:
  Preparer:
    call: (tokenizer)
    methods:
      prepare: (job, model, settings)
llm_server.workers.quotas:
  Quotas:
    call: (queue, database)
    methods:
      charge: (request_id, key_id, tokens)
      written: (rows, totals, day)
      settle: ()
      seed: (key_id)
      restoring: ()
llm_server.workers.recorder:
  Recorder:
    call: (config, journal, metrics)
    methods:
      record: (job, error, result=...)
llm_server.workers.reply:
  Reply:
    call: (generation)
    attributes: [is_complete, is_concluded, can_continue, text, tokens]
    methods:
      next_leg: ()
      expect_stops: (from_engine)
      add: (delta)
      flush: ()
      end_at_length: ()
      usage: ()
      choices: ()
llm_server.workers.stats:
  Stats:
    call: (cluster, dispatcher, jobs, directory, started)
    methods:
      problem: ()
      survey: ()
      snapshot: ()
llm_server.workers.switchboard:
  Switchboard:
    call: (queue, answer)
    methods:
      ask: (question, *, first_only=...)
      receive: (message)
