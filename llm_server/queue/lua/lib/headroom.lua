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
  if ticket.client == 'check' then return end -- No slot is kept free for the checks of lenders.
  if call('ZADD', key, now + seconds, client_prefix(ticket)) == 1 then
    call('ZREMRANGEBYRANK', key, 0, -MAX_RESERVED * MAX_RESERVED - 2)
  end
end

-- A client whose requests are already in line gains nothing from a slot that is kept free.
local function note_backlogged(ticket)
  call('ZREM', 'llm:active:' .. ticket.model, client_prefix(ticket))
end

local function are_others_active(ticket)
  local active = call('ZRANGEBYSCORE', 'llm:active:' .. ticket.model, now, '+inf', 'LIMIT', 0, 2)
  return #active > 1 or (#active == 1 and active[1] ~= client_prefix(ticket))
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
