-- admit.lua: check a ticket's limits, then run it or queue it. A repeat changes nothing.
-- ARGV     ticket, limits (see ticket.py), today's date
-- Returns  { "running", backend, arrival } or { "waiting", position, arrival }; or, with nothing
--          written, { a reason, its detail }
local ticket, limits, today = cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3]
local paused = call('EXISTS', 'llm:paused') == 1

local function waiting_ahead(of)
  local worse = string.format('(%06d', of.priority + 1)
  return call('ZLEXCOUNT', 'llm:line:' .. of.lane, '-', of.priority < 999999 and worse or '+')
end

local function standing(of)
  if of.backend ~= '' then return { 'running', of.backend, of.arrival } end
  return { 'waiting', waiting_ahead(of), of.arrival }
end

local function over_quota()
  if limits.uses < 0 and limits.daily_tokens < 0 and limits.per_minute < 0 then return end
  if paused then return { 'recounting' } end
  local stored = call('HMGET', 'llm:quota:' .. ticket.key, 'seeded_until', 'uses', 'day', 'tokens')
  if (tonumber(stored[1]) or 0) < now then return { 'unseeded' } end
  local unwritten = 'llm:unwritten:' .. ticket.key
  if limits.uses >= 0 and stored[2] + call('HLEN', unwritten) >= limits.uses then
    return { 'uses' }
  end
  if limits.daily_tokens >= 0 then
    local tokens = stored[3] == today and tonumber(stored[4]) or 0
    for _, more in ipairs(call('HVALS', unwritten)) do tokens = tokens + more end
    if tokens >= limits.daily_tokens then return { 'daily_tokens' } end
  end
  if limits.per_minute >= 0 then
    -- One more fits once the request that many from the end is a minute old.
    local from_end = -math.max(limits.per_minute, 1)
    local at = call('ZRANGE', 'llm:minute:' .. ticket.key, from_end, from_end, 'WITHSCORES')[2]
    local wait = limits.per_minute == 0 and 60 or at and at + 60 - now or 0
    if wait > 0 then return { 'per_minute', math.ceil(wait) } end
  end
end

local function over_limit(has_room)
  if limits.held >= 0 and call('SCARD', 'llm:held:' .. ticket.holder) >= limits.held then
    return { 'held' }
  end
  if not has_room and waiting_ahead(ticket) >= limits.waiting then return { 'waiting_full' } end
end

if not call('ZSCORE', 'llm:leases', ticket.owner) then return { 'unknown_owner' } end
local known = load(ticket.id)
if known then return standing(known) end

if ticket.replaces ~= '' then
  local earlier = load(ticket.replaces)
  if earlier then forget(earlier, 0) end
  ticket.arrival = FRONT
  enqueue(ticket)
  grant_free_slots()
  return standing(load(ticket.id))
end

-- Nobody waits for a slot that is free, so taking one passes nobody.
local free = paused and {} or with_room(ticket.backends)
local refusal = over_quota() or over_limit(#free > 0)
if refusal then return refusal end

if ticket.key ~= '' then charge(ticket.owner, ticket.key, ticket.request, limits.reserve, now) end
ticket.arrival = now_stamp
if #free > 0 then
  local share = read_share(ticket)
  catch_up(share)
  start(ticket, place(ticket, free), share)
else
  enqueue(ticket)
end
return standing(ticket)
