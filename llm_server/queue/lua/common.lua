-- common.lua: stands before every other script. All keys start with "llm:".
--
--   tickets            hash    id -> ticket, as ticket.py describes it
--   leases             zset    owner, scored by when its lease ends
--   owned:<owner>      hash    ticket id -> its backend, or "" while it waits
--   inbox:<owner>      list    grants, questions and answers for that process
--   slots:<backend>    set     tickets running there
--   held:<holder>      set     tickets that count against one address or key
--   paused             string  nothing is granted until a beat after this time
--
-- A lane holds the waiting tickets that can use the same backends for the same model. There is
-- usually one per model. Its sorted sets are ordered by member, so every field is padded.
--
--   lanes              hash    lane -> its model and backends, while anything waits in it
--   line:<lane>        zset    "priority client arrival id cost" for each ticket
--   turns:<lane>       zset    "priority service arrival id" for each client's oldest ticket
--   turn-of:<lane>     hash    "priority client " -> its member of turns
--   share:<model>:<priority>:<client>
--                      hash    used: tokens it was served; pending: estimates for what is running
--   clocks             hash    "model:priority" -> the service at which a newcomer starts
--   homes, homes:old   hash    conversation mark -> backend
--   placed             hash    backend -> when it last got a new conversation
--   pace               hash    model -> recent requests, seconds and tokens
--
-- A key's use is what SQL had when last told, plus the requests that have not reached SQL yet.
--
--   quota:<key>        hash    uses, day, tokens; seeded_until: when SQL must be asked again
--   unwritten:<key>    hash    request id -> tokens
--   owes:<owner>       set     "key request" for each of its unwritten requests
--   minute:<key>       zset    request id, scored by arrival

local call = redis.call

local SHARE_SECONDS = 600
local HOMES_PER_GENERATION = 4096
local FRONT = '0000000000000000' -- the arrival of a ticket that has waited its turn once already

local time = call('TIME')
local now = time[1] + time[2] / 1e6
local now_stamp = string.format('%010d%06d', time[1], time[2])

local function load(id)
  local stored = call('HGET', 'llm:tickets', id)
  return stored and cjson.decode(stored)
end

local function save(ticket)
  call('HSET', 'llm:tickets', ticket.id, cjson.encode(ticket))
  call('HSET', 'llm:owned:' .. ticket.owner, ticket.id, ticket.backend)
  call('SADD', 'llm:held:' .. ticket.holder, ticket.id)
end

local function flow_of(ticket)
  return string.format('%06d %s ', ticket.priority, ticket.client)
end

local function entry_of(ticket)
  return string.format('%s%s %s %d', flow_of(ticket), ticket.arrival, ticket.id, ticket.cost)
end

-- Fair shares ------------------------------------------------------------------------------------

local function read_share(ticket)
  local class = ticket.model .. ':' .. ticket.priority
  local key = 'llm:share:' .. class .. ':' .. ticket.client
  local clock = tonumber(call('HGET', 'llm:clocks', class)) or 0
  local stored = call('HMGET', key, 'used', 'pending')
  local used, pending = tonumber(stored[1]) or clock, tonumber(stored[2]) or 0
  return { key = key, class = class, clock = clock, used = used, pending = pending }
end

local function write_share(share)
  call('HSET', share.key, 'used', share.used, 'pending', share.pending)
  call('EXPIRE', share.key, SHARE_SECONDS)
end

-- Idle time banks no credit: a client with nothing waiting catches up with the clock.
local function catch_up(share)
  share.used = math.max(share.used, share.clock - share.pending)
end

-- Gives the client's oldest waiting ticket in this lane the turn that its service has earned.
local function take_turn(ticket, share)
  local lane, flow = ticket.lane, flow_of(ticket)
  local previous = call('HGET', 'llm:turn-of:' .. lane, flow)
  if previous then call('ZREM', 'llm:turns:' .. lane, previous) end
  local oldest = call('ZRANGEBYLEX', 'llm:line:' .. lane, '[' .. flow, '(' .. flow .. '~', 'LIMIT', 0, 1)[1]
  if oldest then
    local arrival, id = string.match(oldest, '(%d+) (%S+) %d+$')
    local service = arrival == FRONT and 0 or math.max(share.used + share.pending, 0)
    local turn = string.format('%06d %016.0f %s %s', ticket.priority, service, arrival, id)
    call('ZADD', 'llm:turns:' .. lane, 0, turn)
    call('HSET', 'llm:turn-of:' .. lane, flow, turn)
  elseif previous then
    call('HDEL', 'llm:turn-of:' .. lane, flow)
    if call('EXISTS', 'llm:line:' .. lane) == 0 then call('HDEL', 'llm:lanes', lane) end
  end
end

-- Placement --------------------------------------------------------------------------------------

-- The backends that have a free slot, each as { id, running, load }.
local function with_room(backends)
  local free = {}
  for _, backend in ipairs(backends) do
    local running = call('SCARD', 'llm:slots:' .. backend[1])
    if running < backend[2] then
      free[#free + 1] = { id = backend[1], running = running, load = running / backend[2] }
    end
  end
  return free
end

local function home_of(marks)
  local recent = call('HMGET', 'llm:homes', unpack(marks))
  local older = call('HMGET', 'llm:homes:old', unpack(marks))
  for at = 1, #marks do
    if recent[at] or older[at] then return recent[at] or older[at] end
  end
end

local function remember_home(mark, backend)
  call('HSET', 'llm:homes', mark, backend)
  if call('HLEN', 'llm:homes') >= HOMES_PER_GENERATION then
    call('RENAME', 'llm:homes', 'llm:homes:old')
  end
end

local function least_busy(free)
  local best
  for _, backend in ipairs(free) do
    backend.placed = call('HGET', 'llm:placed', backend.id) or ''
    if not best or backend.load < best.load
      or (backend.load == best.load and backend.placed < best.placed) then
      best = backend
    end
  end
  return best
end

local function place(ticket, free)
  if #ticket.marks == 0 and #free == 1 then return free[1].id end
  local home = #ticket.marks > 0 and home_of(ticket.marks)
  local choice = least_busy(free)
  for _, backend in ipairs(free) do
    local far_busier = backend.load > choice.load + 0.5 and backend.running >= choice.running + 4
    if backend.id == home and not far_busier then choice = backend end
  end
  if choice.id ~= home then call('HSET', 'llm:placed', choice.id, now_stamp) end
  if #ticket.marks > 0 then remember_home(ticket.marks[1], choice.id) end
  return choice.id
end

-- Quotas -----------------------------------------------------------------------------------------

local function charge(owner, key, request, tokens, at)
  call('HSET', 'llm:unwritten:' .. key, request, tokens)
  call('SADD', 'llm:owes:' .. owner, key .. ' ' .. request)
  call('ZREMRANGEBYSCORE', 'llm:minute:' .. key, '-inf', now - 60)
  call('ZADD', 'llm:minute:' .. key, 'NX', at, request)
  call('EXPIRE', 'llm:minute:' .. key, 60)
end

local function discharge(owner, key, request)
  call('HDEL', 'llm:unwritten:' .. key, request)
  call('SREM', 'llm:owes:' .. owner, key .. ' ' .. request)
end

-- The life of a ticket ---------------------------------------------------------------------------

local function enqueue(ticket)
  local share = read_share(ticket)
  if call('HEXISTS', 'llm:turn-of:' .. ticket.lane, flow_of(ticket)) == 0 then catch_up(share) end
  write_share(share)
  save(ticket)
  call('ZADD', 'llm:line:' .. ticket.lane, 0, entry_of(ticket))
  call('HSETNX', 'llm:lanes', ticket.lane, cjson.encode({ model = ticket.model, backends = ticket.backends }))
  take_turn(ticket, share)
end

local function start(ticket, backend, share)
  -- The clock follows settled service only, since an estimate may be far too high.
  if share.used > share.clock then call('HSET', 'llm:clocks', share.class, share.used) end
  share.pending = share.pending + ticket.cost
  write_share(share)
  ticket.backend, ticket.marks = backend, {}
  save(ticket)
  call('SADD', 'llm:slots:' .. backend, ticket.id)
end

-- Removes a ticket, waiting or running, whose true cost was `spent`.
local function forget(ticket, spent)
  local share = read_share(ticket)
  local waiting_clients = call('ZCARD', 'llm:turns:' .. ticket.lane)
  if ticket.backend == '' then
    call('ZREM', 'llm:line:' .. ticket.lane, entry_of(ticket))
  else
    call('SREM', 'llm:slots:' .. ticket.backend, ticket.id)
    share.used, share.pending = share.used + spent, math.max(share.pending - ticket.cost, 0)
    -- Service that kept nobody waiting is not held against a client.
    if waiting_clients + share.pending == 0 then call('DEL', share.key) else write_share(share) end
  end
  call('HDEL', 'llm:tickets', ticket.id)
  call('HDEL', 'llm:owned:' .. ticket.owner, ticket.id)
  call('SREM', 'llm:held:' .. ticket.holder, ticket.id)

  if waiting_clients == 0 then return end
  take_turn(ticket, share)
  -- Move the clock by about one client's part of this service. Left still, it would let an endless
  -- stream of newcomers pass everyone who has ever been served.
  local clients = waiting_clients + 1
  for _, backend in ipairs(ticket.backends) do clients = clients + backend[2] end
  call('HSET', 'llm:clocks', share.class, share.clock + spent / clients)
end

local function forget_owner(owner)
  for _, id in ipairs(call('HKEYS', 'llm:owned:' .. owner)) do
    local ticket = load(id)
    if ticket then forget(ticket, ticket.backend == '' and 0 or ticket.cost) end
  end
  for _, owed in ipairs(call('SMEMBERS', 'llm:owes:' .. owner)) do
    discharge(owner, string.match(owed, '(%S+) (%S+)'))
  end
  call('DEL', 'llm:owned:' .. owner, 'llm:inbox:' .. owner)
  call('ZREM', 'llm:leases', owner)
end

-- Service is not comparable between models, so those that share a backend go by arrival.
local function goes_first(lane, other)
  if lane.model == other.model then return lane.turn < other.turn end
  local function without_service(turn) return string.sub(turn, 1, 7) .. string.sub(turn, 25) end
  return without_service(lane.turn) < without_service(other.turn)
end

-- After this, no ticket waits while a slot that it could use is free.
local function grant_free_slots()
  local stored = call('HGETALL', 'llm:lanes')
  if #stored == 0 or call('EXISTS', 'llm:paused') == 1 then return end
  local lanes = {}
  for at = 1, #stored, 2 do lanes[stored[at]] = cjson.decode(stored[at + 1]) end
  while true do
    local best
    for name, lane in pairs(lanes) do
      lane.free = with_room(lane.backends)
      lane.turn = #lane.free > 0 and call('ZRANGE', 'llm:turns:' .. name, 0, 0)[1]
      if lane.turn and (not best or goes_first(lane, best)) then best = lane end
    end
    if not best then return end
    local ticket = load(string.match(best.turn, '%S+$'))
    local share = read_share(ticket)
    call('ZREM', 'llm:line:' .. ticket.lane, entry_of(ticket))
    start(ticket, place(ticket, best.free), share)
    take_turn(ticket, share)
    call('RPUSH', 'llm:inbox:' .. ticket.owner, cjson.encode({ grant = ticket.id, backend = ticket.backend }))
  end
end

