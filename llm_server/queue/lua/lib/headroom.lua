-- Keeps the last slots from a client that already has one, while others are active.
--
--   running:<model>    hash    client -> its running tickets
--   active:<model>     zset    "priority client " of the latest clients that have no backlog,
--                              scored by when they will no longer count

local ACTIVE_SECONDS = 30
local MAX_RESERVED = 6

local function running_of(ticket)
  return tonumber(call('HGET', 'llm:running:' .. ticket.model, ticket.client)) or 0
end

local function count_running(ticket, change)
  local key = 'llm:running:' .. ticket.model
  local running = call('HINCRBY', key, ticket.client, change)
  if running <= 0 then call('HDEL', key, ticket.client) end
  return running
end

local function note_active(ticket, seconds)
  local key = 'llm:active:' .. ticket.model
  if call('ZADD', key, now + seconds, client_prefix(ticket)) == 1 then
    call('ZREMRANGEBYRANK', key, 0, -MAX_RESERVED * MAX_RESERVED - 2)
  end
end

-- A client whose requests are already in line gains nothing from a slot that is kept free.
local function note_backlogged(ticket)
  call('ZREM', 'llm:active:' .. ticket.model, client_prefix(ticket))
end

-- People pause between turns, so few need a slot at once: the square root of their number.
-- Nothing is kept for a worse priority.
local function reserve_from(ticket, pool)
  pool.active = pool.active or call('ZRANGEBYSCORE', 'llm:active:' .. ticket.model, now, '+inf')
  local own, others = client_prefix(ticket), 0
  for _, prefix in ipairs(pool.active) do
    if prefix ~= own and tonumber(string.sub(prefix, 1, 6)) <= ticket.priority then others = others + 1 end
  end
  return min(math.ceil(math.sqrt(others)), math.floor(pool.slots / 2), MAX_RESERVED)
end

-- One slot stays free, and `reserve` stay beyond the reach of clients' second and later tickets.
local function is_held_back(ticket, pool, reserve, freed)
  local running = pool.running - freed
  local extras = running - call('HLEN', 'llm:running:' .. ticket.model)
  return pool.slots - running <= 1 or extras + 2 > pool.slots - reserve
end

-- A ticket that does not fit blocks those behind it, or small ones would pass it for ever.
local function fits_beside_others(ticket, backend, pool)
  local context = (backend.record.shared_context or {})[ticket.model]
  if not context or backend.running == 0 then return true end
  local held = ticket.size or 0
  for _, id in ipairs(call('SMEMBERS', 'llm:slots:' .. backend.id)) do
    local other = load(id)
    if other and other.model == ticket.model then held = held + (other.size or 0) end
  end
  pool.closed = pool.closed or {}
  pool.closed[backend] = pool.closed[backend] or held > context
  return not pool.closed[backend]
end

-- Returns the backends with room that this ticket may take, and whether headroom keeps it from any.
local function available_to(ticket, pool)
  local fastest = #pool.all > 1 and fastest_of(pool)
  local free = fastest and fastest.slots - fastest.running or pool.slots - pool.running
  local reserve = free <= MAX_RESERVED and running_of(ticket) > 0 and reserve_from(ticket, pool) or 0
  if reserve > 0 and is_held_back(ticket, pool, reserve, 0) then return {}, true end

  -- The reserve must not lie on the slow backends alone.
  local kept = fastest and free <= min(reserve, math.floor(fastest.slots / 8)) and fastest
  local available, held_back = {}, false
  for _, backend in ipairs(pool.available) do
    -- A reply that has already moved once is not risked on a half-open backend.
    local is_half_open = backend.record.trips and not pool.last_resort
    if backend == kept then
      held_back = true
    elseif not (is_half_open and ticket.replaces ~= '') and takes_model(backend, ticket.model, pool)
      and fits_beside_others(ticket, backend, pool) then
      available[#available + 1] = backend
    end
  end
  return available, held_back
end
