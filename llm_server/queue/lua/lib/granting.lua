-- Decides who gets a free slot. It looks only LOOKAHEAD tickets down each lane, so its cost does
-- not grow with the queue.

local JUMP_SECONDS = 2 -- for which a ticket may be passed by others that are cached where it is not

-- A client may get only so far ahead of another by passing it.
local function is_within_lead(entry, passed)
  return entry.service - passed.service <= 2 * max(entry.ticket.cost, passed.ticket.cost)
end

local function note_passed(ticket)
  if ticket.passed_at then return end
  ticket.passed_at = now
  save(ticket)
end

local function is_backlogged(ticket)
  local prefix = client_prefix(ticket)
  return call('ZLEXCOUNT', 'llm:line:' .. ticket.lane, '[' .. prefix, '(' .. prefix .. '~') > 1
end

local function is_reserved_for_better(entry, backend, reserved_for)
  return entry.priority > (reserved_for[backend] or entry.priority)
end

local function evaluate(entry, pool, awaiting, unseen)
  entry.ticket = entry.ticket or load(entry.id)
  local available, held_back = available_to(entry.ticket, pool)
  for at = #available, 1, -1 do
    if is_reserved_for_better(entry, available[at], pool.reserved_for) then table.remove(available, at) end
  end
  entry.choice = #available > 0 and choose(entry.ticket, pool, available, awaiting, unseen)
  return held_back and not entry.choice
end

local function has_affinity(entry)
  return entry.choice.backend.id == entry.ticket.affinity
end

-- The entry at `at` would run cold. One a little further on may be cached on that very backend.
local function warmer_than(line, at, pool)
  local first = line[at]
  local ticket, backend = first.ticket, first.choice.backend
  local is_due = ticket.arrival == FRONT or now - (ticket.passed_at or now) >= min(JUMP_SECONDS, ticket.max_pass_seconds)
  if #ticket.backends == 1 or is_due or has_affinity(first) then return end
  for later = at + 1, #line do
    local entry = line[later]
    if entry.priority > first.priority then return end
    entry.ticket = entry.ticket or load(entry.id)
    if entry.ticket.affinity == backend.id and is_within_lead(entry, first)
      and running_of(entry.ticket) <= running_of(ticket) then
      evaluate(entry, pool, {}, 0)
      if entry.choice and not entry.choice.awaited and has_affinity(entry) then
        note_passed(ticket)
        return entry
      end
    end
  end
end

-- Returns the entry of this lane that should start now, if any, and the priority of one that headroom
-- holds back. A slot that is denied to that one must not go to a worse priority.
local function pick(lane, pool)
  local is_cold = is_cold_lane(lane.name)
  local line = (is_cold and cold_line or #lane.backends == 1 and turns_of or line_of)(lane, LOOKAHEAD)
  local awaiting, backlogged, held_priority = {}, nil, nil
  for at, entry in ipairs(line) do
    if held_priority and entry.priority > held_priority then break end
    -- The last entry stands for those behind it, since a long line makes a slow backend worth using.
    local is_last = at >= LOOKAHEAD or at == #line or line[at + 1].priority > entry.priority
    local unseen = is_last and #lane.backends > 1 and max(waiting_in(lane.name, entry.priority) - at, 0) or 0
    if evaluate(entry, pool, awaiting, unseen) then held_priority = entry.priority end
    if is_cold and not entry.choice then claim_memory(entry.ticket, pool) end
    local awaited = entry.choice and entry.choice.awaited
    if awaited then
      awaiting[awaited] = (awaiting[awaited] or 0) + 1
      note_passed(entry.ticket)
      backlogged = backlogged or is_backlogged(entry.ticket) and entry
    elseif entry.choice then
      -- A client with a backlog stops waiting for a better backend once it falls behind its share.
      local is_behind = backlogged and backlogged.priority == entry.priority
        and backlogged.ticket.client ~= entry.ticket.client and not is_within_lead(entry, backlogged)
      return is_behind and backlogged or warmer_than(line, at, pool) or entry, held_priority
    end
  end
  return nil, held_priority
end

-- Lenders go first on their own GPUs. If a later lane bars the backend that was picked, the lanes pick again, knowing that.
local function next_entry(lanes)
  for _, lane in ipairs(lanes) do
    local entry = lane.has_own_backends and turns_of(lane, 1)[1]
    if entry then
      entry.ticket = load(entry.id)
      entry.choice = own_backend_for(entry.ticket, pool_of(lane.backends))
      if entry.choice then return entry end
    end
  end
  local reserved_for, best = {}, nil
  repeat
    best = nil
    for _, lane in ipairs(lanes) do
      local pool = pool_of(lane.backends)
      if #pool.available > 0 then
        pool.reserved_for = reserved_for
        local entry, held_priority = pick(lane, pool)
        if entry and (not best or comes_before(entry, best)) then best = entry end
        for _, backend in ipairs(held_priority and pool.available or {}) do reserved_for[backend] = min(reserved_for[backend] or held_priority, held_priority) end
      end
    end
  until not (best and is_reserved_for_better(best, best.choice.backend, reserved_for))
  return best
end

-- After this, a ticket waits beside a free slot only if it is better off waiting, or for headroom.
-- The ticket `asking` hears of its grant from the script's answer.
local function grant_free_slots(asking)
  local lanes = read_lanes()
  if #lanes == 0 or call('EXISTS', 'llm:paused') == 1 then return end
  for entry in next_entry, lanes do
    local ticket = entry.ticket
    local share = read_share(ticket)
    call('ZREM', 'llm:line:' .. ticket.lane, entry_of(ticket))
    note_placement(ticket, entry.choice)
    start(ticket, entry.choice.backend, share)
    take_turn(ticket, share)
    if ticket.id ~= asking then send_to(ticket.owner, { grant = ticket.id, backend = ticket.backend, slices = ticket.slices }) end
  end
end
