-- declare.lua: tell the cluster what a process knows of its backends. A repeat changes nothing.
-- ARGV     a list of Declaration (see backends.py), the default model, the one that it replaces
-- Returns  the cluster's default model
local default, replaced = ARGV[2], ARGV[3]
local RENAMING_SECONDS = 10 -- by then every process has read the edit
local FORGOTTEN_SECONDS = 86400

local function rename(old, id)
  for _, ticket in ipairs(running_on(old)) do
    ticket.seat = id
    save(ticket)
  end
  call('SUNIONSTORE', 'llm:slots:' .. id, 'llm:slots:' .. id, 'llm:slots:' .. old.id)
  call('DEL', 'llm:slots:' .. old.id)
  local known = read_json('llm:backends', id) -- a node may read the edit long after the others
  if not known or known.renamed then call('HSET', 'llm:backends', id, cjson.encode(old.record)) end
  old.record = { renamed = id, renamed_until = now + RENAMING_SECONDS, declared_at = now }
  store(old)
  loaded_backends = {}
end

local function forget_the_undeclared()
  for _, id in ipairs(call('HKEYS', 'llm:backends')) do
    local declared_at = read_json('llm:backends', id).declared_at or now
    if now - declared_at > FORGOTTEN_SECONDS and call('EXISTS', 'llm:slots:' .. id) == 0 then
      call('HDEL', 'llm:backends', id)
    end
  end
end

for _, declared in ipairs(cjson.decode(ARGV[1])) do
  if declared.former_id ~= '' then
    local old = backend_of(declared.former_id)
    if old.id ~= declared.id then rename(old, declared.id) end
  end
  local backend = backend_of(declared.id)
  local record = backend.record
  if not record.declared_at then forget_the_undeclared() end
  if declared.slots > 0 then
    record.learned = declared.learns and (record.learned or declared.slots) or nil
    record.slots = record.learned or declared.slots
  end
  if #declared.models > 0 then record.models = declared.models end
  if declared.swaps ~= cjson.null then record.swaps = declared.swaps or nil end
  if record.swaps and declared.loaded ~= cjson.null then note_loaded(backend, declared.loaded, now - declared.probed_ago) end
  if declared.has_returned then -- perhaps with other flags
    clear_strikes(record)
    record.shared_context = nil
  end
  if declared.tokenizer_stalled then record.tokenizer_stalled_at = now end
  record.declared_at, record.renamed, record.renamed_until = now, nil, nil
  if not record.tried_at then record.tried, record.tried_at = tonumber(call('GET', 'llm:placements')), now end
  store(backend)
end
grant_free_slots()

local stored = call('GET', 'llm:default')
if default == '' or (stored and stored ~= replaced) then return stored end
call('SET', 'llm:default', default)
return default
