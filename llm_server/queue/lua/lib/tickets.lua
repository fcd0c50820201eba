-- Adds, starts and removes tickets. Beside the fields in ticket.py, it gets
--
--   conversation, affinity, warm_tokens, has_dropped_turns    see affinity.lua
--   saved                      by how much its cost was lowered for the tokens that it should find cached
--   slices                     see slices.lua
--   distance, resident_since, answers_quickly    see memory.lua
--   since, passed_at           when it began to wait, and when a slot first went past it
--   backend_id, started_at, load    its backend's present id, and how many ran there at its start
--   cached, exploring, loads   for measuring that backend
--   asked_at_cost              its `pause_cost` when it was last asked to pause

local function register(ticket)
  save(ticket)
  call('HSET', 'llm:owned:' .. ticket.owner, ticket.id, ticket.backend)
  call('SADD', 'llm:held:' .. ticket.holder, ticket.id)
  if ticket.key_account ~= '' then call('SADD', 'llm:held:' .. ticket.key_account, ticket.id) end
end

local function enqueue(ticket)
  local share, is_first = read_share(ticket), not has_turn(ticket)
  if is_first then catch_up(share) end
  if is_first and running_of(ticket) == 0 then note_active(ticket, SHARE_SECONDS) else note_backlogged(ticket) end
  write_share(share)
  ticket.since = ticket.since or now
  rank_among_users(ticket)
  register(ticket)
  call('ZADD', 'llm:line:' .. ticket.lane, 0, entry_of(ticket))
  local lane = { model = ticket.model, backends = ticket.backends, has_own_backends = #ticket.own_backends > 0 or nil }
  call('HSETNX', 'llm:lanes', ticket.lane, cjson.encode(lane))
  take_turn(ticket, share)
end

-- Returns how many its client now has running.
local function start(ticket, backend, share)
  -- The clock follows settled service only, since an estimate may be far too high.
  if share.used > share.clock then call('HSET', 'llm:clocks', share.class, share.used) end
  share.pending = share.pending + ticket.cost
  write_share(share)
  for _, pair in ipairs(ticket.backends) do -- its owner may know the backend by another id
    if ticket.backend == '' and backend_of(pair[1]) == backend then ticket.backend = pair[1] end
  end
  if not next(backend.record) then store(backend) end -- its slots are found by its record
  backend.running, backend.tickets, backend.turns = backend.running + 1, nil, nil
  ticket.backend_id, ticket.started_at, ticket.load = backend.id, now, backend.running
  ticket.prefix_hashes, ticket.suffix_hashes, ticket.prefix_profile = {}, {}, ''
  register(ticket)
  call('SADD', 'llm:slots:' .. backend.id, ticket.id)
  return count_running(ticket, 1)
end

-- Removes a ticket, waiting or running, whose true cost was `spent`. `stats` is its AttemptStats.
local function forget(ticket, spent, stats)
  local share = read_share(ticket)
  local waiting_clients = call('ZCARD', 'llm:turns:' .. ticket.lane)
  local running
  if ticket.backend == '' then
    call('ZREM', 'llm:line:' .. ticket.lane, entry_of(ticket))
    running = running_of(ticket)
  else
    local backend = backend_of(ticket.backend_id)
    backend.running = backend.running - call('SREM', 'llm:slots:' .. ticket.backend_id, ticket.id)
    backend.tickets, backend.turns = nil, nil
    if ticket.conversation and backend.record.is_own then vacate(ticket, backend, stats) end
    running = count_running(ticket, -1)
    if is_lent_by_client(backend, ticket) then spent = 0 end
    share.used, share.pending = share.used + spent, max(share.pending - ticket.cost, 0)
    -- Service that kept nobody waiting is not held against a client.
    if share.pending + waiting_clients == 0 and not is_awaited(ticket.model) then call('DEL', share.key) else write_share(share) end
  end
  call('HDEL', 'llm:tickets', ticket.id)
  call('HDEL', 'llm:owned:' .. ticket.owner, ticket.id)
  call('SREM', 'llm:held:' .. ticket.holder, ticket.id)
  if ticket.key_account ~= '' then call('SREM', 'llm:held:' .. ticket.key_account, ticket.id) end

  if waiting_clients > 0 then
    take_turn(ticket, share)
    -- Move the clock by about one client's part of this service. Left still, it would let an endless
    -- stream of newcomers pass everyone who has ever been served.
    local clients = waiting_clients + 1
    for _, pair in ipairs(ticket.backends) do clients = clients + backend_of(pair[1], pair[2]).slots end
    call('HSET', 'llm:clocks', share.class, share.clock + spent / clients)
  end
  if running <= 0 and (waiting_clients == 0 or not has_turn(ticket)) then note_active(ticket, ACTIVE_SECONDS) end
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
  call('HDEL', 'llm:ends', owner)
  call('ZREM', 'llm:leases', owner)
end

-- Its owner may find that it can no longer be paused, so it is asked again only when that cost has changed.
local function ask_to_pause(ticket, only_unstarted)
  ticket.asked_at_cost, ticket.pause_cost = ticket.pause_cost, 'refused'
  save(ticket)
  send_to(ticket.owner, { pause = ticket.id, only_unstarted = only_unstarted })
end
