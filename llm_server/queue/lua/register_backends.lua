-- Tell the cluster what a process knows of its backends. A repeat changes nothing.
-- ARGV     a list of Registration (see backends.py), the default model, the one that it replaces
-- Returns  the cluster's default model
local default, replaced = ARGV[2], ARGV[3]
local RENAMING_SECONDS = 10 -- by then every process has read the edit
local FORGOTTEN_SECONDS = 86400

local function rename(old, id)
  for _, ticket in ipairs(running_on(old)) do
    ticket.backend_id = id
    save(ticket)
  end
  call('SUNIONSTORE', 'llm:slots:' .. id, 'llm:slots:' .. id, 'llm:slots:' .. old.id)
  call('DEL', 'llm:slots:' .. old.id)
  local known = read_json('llm:backends', id) -- a node may read the edit long after the others
  if not known or known.renamed then call('HSET', 'llm:backends', id, cjson.encode(old.record)) end
  old.record = { renamed = id, renamed_until = now + RENAMING_SECONDS, registered_at = now }
  store(old)
  loaded_backends = {}
end

local function forget_unregistered()
  for _, id in ipairs(call('HKEYS', 'llm:backends')) do
    local registered_at = read_json('llm:backends', id).registered_at or now
    if now - registered_at > FORGOTTEN_SECONDS and call('EXISTS', 'llm:slots:' .. id) == 0 then
      call('HDEL', 'llm:backends', id)
    end
  end
end

for _, registration in ipairs(cjson.decode(ARGV[1])) do
  if registration.former_id ~= '' then
    local old = backend_of(registration.former_id)
    if old.id ~= registration.id then rename(old, registration.id) end
  end
  local backend = backend_of(registration.id)
  local record = backend.record
  if not record.registered_at then forget_unregistered() end
  if registration.slots > 0 then
    record.learned = registration.learns and (record.learned or registration.slots) or nil
    record.slots = record.learned or registration.slots
  end
  if #registration.models > 0 then record.models = registration.models end
  if registration.swaps ~= cjson.null then record.swaps = registration.swaps or nil end
  if record.swaps and registration.loaded ~= cjson.null then note_loaded(backend, registration.loaded, now - registration.probed_ago) end
  if registration.memory ~= cjson.null then
    local told = registration.memory > 0 and registration.memory or nil
    if told ~= record.memory then record.learned_memory, record.kept = nil, nil end
    record.is_own, record.memory = registration.is_own or nil, told
    record.slot_memory = registration.slot_memory > 0 and registration.slot_memory or nil
  end
  if registration.has_returned then -- perhaps with other flags
    close_circuit(record)
    record.shared_context, record.learned_memory, record.kept, record.doubts = nil
    call('DEL', 'llm:conversations:' .. backend.id)
  end
  record.is_proven = registration.is_proven or nil
  if registration.tokenizer_stalled then record.tokenizer_stalled_at = now end
  record.registered_at, record.renamed, record.renamed_until = now, nil, nil
  if not record.tried_at then record.tried, record.tried_at = tonumber(call('GET', 'llm:placements')), now end
  store(backend)
end
grant_free_slots()

local stored = call('GET', 'llm:default')
if default == '' or (stored and stored ~= replaced) then return stored end
call('SET', 'llm:default', default)
return default
