-- A backend's slots have turned out to share one context.
-- ARGV     backend, model, the tokens of that context
local backend = backend_of(ARGV[1])

backend.record.shared_context = backend.record.shared_context or {}
backend.record.shared_context[ARGV[2]] = tonumber(ARGV[3])
store(backend)
