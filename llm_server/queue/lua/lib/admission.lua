-- Decides which sessions get a backend's memory. A session is a conversation with a large prompt.
-- Its warm turn goes at once. A cold one waits in a lane of its own, where it holds up no chat.
-- Beside the fields in tickets.lua, a ticket gets
--
--   is_session, tokens         tokens: its prompt's, corrected by the engine's count of its last turn
--   is_agent                   whether it is a session whose last turn was awaited by a program
--   is_cold                    whether it must find room before it may start
--   promised                   the backend on which another session has made way for it

local COLD = '+cold' -- ends the name of such a lane
local SESSION_SHARE, SESSION_TOKENS = 1 / 16, 16384 -- of the largest memory; either makes a session
local FILL = 0.95 -- The rest is for sessions to grow into.
-- These are in units of a backend's hold_seconds. Each change of sessions costs a reading, so stays are long.
local MIN_STAY, PATIENCE, LONGEST_WAIT = 7, 10, 12

local function is_cold_lane(name)
  return string.sub(name, -#COLD) == COLD
end

local function waited(ticket)
  return now - (ticket.since or now)
end

local function longest_wait(ticket, backend)
  return min(LONGEST_WAIT * hold_seconds(backend), ticket.max_memory_wait)
end

-- Returns after how long a ticket starts, whether there is room or not. That leaves time to read
-- some of the others in its lane, which may fall due together.
local function due_after(ticket, backend)
  local longest, others = longest_wait(ticket, backend), call('ZCARD', 'llm:line:' .. ticket.lane) / #ticket.backends
  return max(longest - others * ticket.prompt * prefill_of(backend) / 2, longest / 2)
end

-- Everything that was used since the oldest held turn counts, since the engine evicts that first.
local function shortfall(ticket, backend)
  local memory, oldest = memory_of(backend), now
  if not memory then return 0 end
  for _, turn in ipairs(turns_on(backend)) do
    local must_stay = turn.priority <= ticket.priority and turn.id ~= ticket.conversation
    if must_stay and is_holding(turn, backend) then oldest = min(oldest, turn.used_at) end
  end
  local needed, sessions = memory_for(ticket, backend, function(turn) return turn.used_at >= oldest end)
  return sessions > 0 and max(needed - memory * (backend.record.slot_memory and 1 or FILL), 0) or 0
end

local function is_overdue(ticket, backend)
  return waited(ticket) >= due_after(ticket, backend)
end

local function lacks_memory(ticket, pool)
  for _, backend in ipairs(pool.all) do
    if is_overdue(ticket, backend) or shortfall(ticket, backend) == 0 then return false end
  end
  return #pool.all > 0
end

local function admits(backend, ticket, pool)
  if not ticket.is_session or ticket.max_memory_wait == 0 then return true end
  if not ticket.is_cold and ticket.affinity == backend.id then return true end
  -- Even an overdue prompt waits for the reader, since each one more makes every chat wait longer.
  if has_reader(backend, ticket.priority) and slice_tokens(ticket, backend) then return false end
  if is_overdue(ticket, backend) then return true end
  local is_claimed = pool.claimed[backend] or ticket.priority > (pool.claiming_priority or ticket.priority)
  return not (is_claimed and memory_of(backend)) and shortfall(ticket, backend) == 0
end

-- A ticket that finds no room keeps those behind it off one backend, or smaller ones would pass it for
-- ever. It keeps worse priorities off all.
local function claim_memory(ticket, pool)
  if not lacks_memory(ticket, pool) then return end
  local nearest, least
  for _, backend in ipairs(pool.all) do
    local missing = backend.id == ticket.promised and 0 or shortfall(ticket, backend)
    if not pool.claimed[backend] and (not least or missing < least) then nearest, least = backend, missing end
  end
  if nearest then pool.claimed[nearest] = true end
  pool.claiming_priority = pool.claiming_priority or ticket.priority
end

local function sessions_by_client(backends)
  local counts = {}
  for _, pair in ipairs(backends) do
    local backend = backend_of(pair[1], pair[2])
    for _, turn in ipairs(memory_of(backend) and turns_on(backend) or {}) do
      if turn.is_session and is_holding(turn, backend) then counts[turn.client] = (counts[turn.client] or 0) + 1 end
    end
  end
  return counts
end

-- Returns each client's next turn in a cold lane. One that was promised room goes first, and then
-- the client that holds the fewest sessions, so that a first session goes before anyone's second.
local function cold_line(lane)
  local line, counts = turns_of(lane, LOOKAHEAD), sessions_by_client(lane.backends)
  for _, entry in ipairs(line) do
    entry.ticket = load(entry.id)
    entry.sessions = counts[entry.ticket.client] or 0
    entry.order = entry.ticket.promised and -1 or entry.sessions
  end
  table.sort(line, function(one, other)
    if one.priority == other.priority and one.order ~= other.order then return one.order < other.order end
    return comes_before(one, other)
  end)
  return line, counts
end

-- Tells whether a waiter should get the memory of a ticket whose client holds that many sessions.
local function has_better_claim(entry, ticket, sessions, last, backend)
  local waiter, hold = entry.ticket, hold_seconds(backend)
  if waiter.priority ~= ticket.priority then return waiter.priority < ticket.priority end
  if now - last.resident_since < MIN_STAY * hold then return false end
  if entry.sessions + 1 < sessions then return true end
  local is_due = waited(waiter) >= due_after(waiter, backend) * PATIENCE / LONGEST_WAIT
  return is_due and (entry.sessions < sessions or waiter.client == ticket.client)
end

-- Tells whether a session must give up its memory, because the sessions have outgrown it or a waiter
-- has the better claim. It does so between two turns, when nothing is lost but the cache.
local function must_make_way(ticket, last, backend)
  local needed, others = memory_for(ticket, backend, function(turn)
    return turn.is_session and turn.priority <= ticket.priority and is_holding(turn, backend)
  end)
  if needed > memory_of(backend) and others > 0 then return true end
  local free = memory_of(backend) - needed - memory_for(nil, backend, function(turn)
    return not turn.is_session and now - turn.used_at <= hold_seconds(backend)
  end)
  for _, lane in ipairs(read_lanes()) do
    if is_cold_lane(lane.name) and serves(lane, backend) then
      local line, counts = cold_line(lane)
      local sessions = (counts[ticket.client] or 0) + (is_holding(last, backend) and 0 or 1)
      for _, entry in ipairs(line) do
        local waiter = entry.ticket
        local has_claim = has_better_claim(entry, ticket, sessions, last, backend)
        if waiter.promised == backend.id or (has_claim and not waiter.promised) then
          free = free - (backend.record.slot_memory or size_of(waiter) / FILL)
          if free < 0 and has_claim then
            waiter.promised = backend.id
            save(waiter)
            return true
          end
        end
      end
    end
  end
end

local function keeps_its_place(ticket, home, last)
  if not (home and serves(ticket, home)) then return false end
  if not memory_of(home) then return 2 * ticket.warm_tokens >= ticket.prompt end
  if not last or ticket.tokens > 2 * last.tokens then return false end
  local is_cached = distance_to(last, ticket, home) <= memory_of(home) + ticket.tokens / 2
  if is_cached and not must_make_way(ticket, last, home) then return true end
  last.is_held = nil
  save_turn(home, ticket.conversation, last)
end

-- Finds out whether a ticket that is about to be queued is a session's, and whether it is cold.
local function classify(ticket)
  if not ticket.conversation then return end
  local home, largest = ticket.affinity and backend_of(ticket.affinity), 0
  local last = home and last_turn_of(ticket, home)
  ticket.tokens = ticket.prompt
  if last then
    if last.is_partly_read then ticket.warm_tokens = min(ticket.warm_tokens, last.prompt) end
    ticket.tokens = ticket.has_dropped_turns and ticket.prompt or max(last.tokens + ticket.prompt - last.prompt, 1)
    ticket.answers_quickly = last.answers_quickly
    if not last.ends_in_call then ticket.answers_quickly = now - last.used_at <= hold_seconds(home) end
  end
  for _, pair in ipairs(ticket.backends) do largest = max(largest, memory_of(backend_of(pair[1], pair[2])) or 0) end
  ticket.is_session = ticket.tokens > min(max(largest * SESSION_SHARE, SMALL_TOKENS), SESSION_TOKENS) or nil
  ticket.is_agent = ticket.is_session and last and (last.ends_in_call or ticket.answers_quickly) or nil
  if last and last.is_session and not ticket.is_session and ticket.warm_tokens == 0 then
    -- An agent's side request names its session, but must not take the place of that.
    ticket.conversation, ticket.session_hash, ticket.tokens = ticket.id, '', ticket.prompt
  end
  ticket.is_cold = ticket.is_session and ticket.max_memory_wait > 0 and not keeps_its_place(ticket, home, last) or nil
  if ticket.is_cold then ticket.lane = ticket.lane .. COLD end
end

-- Returns the seconds between one admission and the next in a lane whose first waits for memory, and
-- the longest that any of it waits. Returns nil for any other lane.
local function memory_pace(lane)
  local first = is_cold_lane(lane.name) and cold_line(lane)[1]
  local pool = first and pool_of(lane.backends)
  if not (first and lacks_memory(first.ticket, pool)) then return end
  local rate, longest = 0, math.huge
  for _, backend in ipairs(pool.all) do
    rate = rate + 1 / max(backend.record.admission_gap or hold_seconds(backend), 0.1)
    longest = min(longest, longest_wait(first.ticket, backend))
  end
  return 1 / rate, longest
end

local function note_admission(ticket, backend)
  local record = backend.record
  if not ticket.is_cold or waited(ticket) == 0 or not memory_of(backend) then return end
  record.admission_gap = average_in(record.admission_gap, now - max(record.admitted_at or 0, ticket.since), 0.2)
  record.admitted_at = now
  store(backend)
end
