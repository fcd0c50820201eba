-- What the whole cluster knows of each backend, and so which have room.
--
--   backends           hash    id -> its record (below)
--   slots:<backend>    set     tickets running there
--
-- A record has
--   slots, learned             how many tickets may run, and that number if it was learned
--   failures, failed_at        the requests that it has failed in a row
--   trips                      how often its circuit breaker has opened since its last success
--   open_until, hung           the circuit is open until then, and half-open after that
--   half_open_ticket           the one ticket that may run while the circuit is half-open
--   shared_context             model -> tokens that its replies must share, once they have overrun them
--   speed                      see speeds.lua; memory.lua, slices.lua and swapping.lua list their own
--   admitted_at, admission_gap when a session that had waited last got memory, and how often one does
--   tried, tried_at, newcomer  when it last got a ticket, and last got a new conversation
--   renamed, renamed_until     for a moment after a live edit, the id that it has now
--   is_proven, served          whether a lent one has shown itself, and the replies that it has made for others
--   suspected_at               when one of those last looked wrong
--   busy_since, hit_rate, models, registered_at, tokenizer_stalled_at

local loaded_backends = {}

-- `slots` stands in until a process has registered the backend.
local function backend_of(id, slots)
  local backend = loaded_backends[id]
  if not backend then
    local record = read_json('llm:backends', id) or {}
    if record.renamed and now < record.renamed_until then return backend_of(record.renamed, slots) end
    backend = { id = id, record = record, running = call('SCARD', 'llm:slots:' .. id) }
    loaded_backends[id] = backend
  end
  backend.slots = backend.record.slots or slots or backend.slots
  return backend
end

local function store(backend)
  call('HSET', 'llm:backends', backend.id, cjson.encode(backend.record))
end

local function running_on(backend)
  if not backend.tickets then
    backend.tickets = {}
    for _, id in ipairs(call('SMEMBERS', 'llm:slots:' .. backend.id)) do
      backend.tickets[#backend.tickets + 1] = load(id) or nil
    end
  end
  return backend.tickets
end

local function is_lent_by_client(backend, ticket)
  for _, id in ipairs(ticket.own_backends) do
    if id == backend.id then return true end
  end
end

local function close_circuit(record)
  record.trips, record.failures, record.failed_at, record.open_until, record.half_open_ticket, record.hung = nil
end

local function is_being_tested(backend)
  local half_open_ticket = backend.record.half_open_ticket
  return half_open_ticket and call('SISMEMBER', 'llm:slots:' .. backend.id, half_open_ticket) == 1
end

-- Where every backend is failing they are all used, so that no request can close a model.
local function room_on(backend, last_resort)
  local record, free = backend.record, max(backend.slots - backend.running, 0)
  if not record.trips or (last_resort and not record.hung) then return free end
  if now < record.open_until and not last_resort then return 0 end
  return is_being_tested(backend) and 0 or min(free, 1)
end

-- Returns the pool of backends that a ticket or a lane names. `all` has those in use, which the
-- counts cover, and `available` those with room, half-open ones included.
local function pool_of(named)
  local pool = { all = {}, available = {}, slots = 0, running = 0, last_resort = true, claimed = {} }
  local backends = {}
  for at, pair in ipairs(named) do
    backends[at] = backend_of(pair[1], pair[2])
    if not backends[at].record.trips then pool.last_resort = false end
  end
  for _, backend in ipairs(backends) do
    if room_on(backend, pool.last_resort) > 0 then pool.available[#pool.available + 1] = backend end
    if pool.last_resort or not backend.record.trips then
      pool.all[#pool.all + 1] = backend
      pool.slots = pool.slots + backend.slots
      pool.running = pool.running + min(backend.running, backend.slots)
    end
  end
  return pool
end
