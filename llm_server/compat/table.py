"""Where the released names are now. Every path here is below `llm_server`."""

MOVED_MODULES = {
    "llm.failures": "wire.failures",
    "llm.fitting": "text.fitting",
    "llm.framing": "wire.framing",
    "llm.prompts": "text.prompts",
    "llm.stop_strings": "text.stop_strings",
    "llm.streaming": "wire.streaming",
    "llm.transport": "wire.transport",
    "routes.body": "routes.http.body",
    "routes.callers": "routes.http.callers",
    "routes.client_socket": "routes.http.client_socket",
    "routes.context": "routes.http.context",
    "routes.fields": "routes.http.fields",
    "routes.openapi": "routes.general.openapi",
    "routes.operations": "routes.general.operations",
    "routes.pages.origin": "routes.http.origin",
    "routes.paths": "routes.http.paths",
    "routes.token_counts": "routes.general.token_counts",
    "workers.admission": "accounts.limits",
    "workers.directory": "accounts.directory",
    "workers.health": "duties.health",
    "workers.heartbeat": "duties.heartbeat",
    "workers.log_writer": "duties.log_writer",
    "workers.quotas": "accounts.quotas",
    "workers.reply": "text.reply",
    "workers.stats": "duties.stats",
}

# Today's module -> a name that it has lost -> its home, with `:name` if that has changed too.
MOVED_NAMES = {
    "cli": dict.fromkeys(("serve", "config_group", "check", "sample"), "commands.serving"),
    "config.schema": {"Mode": "compat.functions"},
    "generation": {
        "Choice": "compat.replies",
        "Event": "compat.replies",
        "Failed": "events",
        "Finished": "compat.replies",
        "Queued": "events",
        "Working": "events",
    },
    "llm.openai": {"delta_of": "llm.chunks"},
    "routes.http.body": {"too_large": "routes.http.receiving"},
    "routes.http.callers": dict.fromkeys(("Address", "Network"), "accounts.addresses"),
    "routes.http.paths": {"addressed_model": "compat.functions"},
    "routes.openai.completions": {"TokenIds": "routes.http.fields"},
    "text.fitting": {"fit": "compat.functions"},
    "cluster.backend": {"DEFAULT_SLOTS": "llm.base"},
    "workers.job": {"Interrupted": "workers.interruptions", "Shortcut": "compat.job"},
    "sampling": {
        "LLAMACPP": "llm.llamacpp:RULES",
        "OOBABOOGA": "llm.oobabooga:RULES",
        "OPENAI": "llm.openai:RULES",
        "VLLM": "llm.vllm:RULES",
        "VLLM_LEGACY": "llm.vllm_legacy:RULES",
    },
    "wire.failures": {"MALFORMED": "errors"},
    "wire.streaming": {"ca_bundle": "wire.dialling", "dechunked": "compat.functions"},
}

# Today's module -> a class whose members have changed -> the adapter in this package that has them.
OLD_MEMBERS = {
    "cluster.backend": {"Backend": "backends:OldBackend"},
    "errors": {"BackendError": "backends:OldBackendError"},
    "duties.heartbeat": {"Heartbeat": "workers:OldHeartbeat"},
    "routes.openai.handler": {"OpenAIHandler": "handlers:OldOpenAIHandler"},
    "routes.request_handler": {"RequestHandler": "handlers:OldRequestHandler"},
    "text.reply": {"Reply": "replies:OldReply"},
    "workers.job": {"Job": "job:OldJob"},
    "workers.preparation": {"Preparer": "workers:OldPreparer"},
    "workers.recorder": {"Recorder": "workers:OldRecorder"},
    "workers.workshop": {"Workshop": "workers:OldWorkshop"},
}
