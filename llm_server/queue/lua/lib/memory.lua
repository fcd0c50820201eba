-- Follows what each backend's KV memory holds. Like the engine, it takes the conversation that was
-- used least recently to be evicted first.
--
--   conversations:<backend>    hash    conversation -> its last turn there, while none is running
--
-- A last turn has these fields of its ticket: client, priority, prompt, opening, opening_tokens,
-- is_session, resident_since and answers_quickly. It also has
--   tokens, used_at            the memory that it left behind, and when
--   ends_in_call               whether a tool's result should follow
--   is_held                    whether that memory is kept for the next turn
--   is_partly_read             whether it ended during its slices, so that `prompt` is only what they read
--
-- A backend's record has
--   is_own                     whether its memory is ours to manage
--   memory, slot_memory        the tokens that it has told us, and those of one slot if each holds one prompt
--   learned_memory, kept       what warm and cold turns have shown, and how far back a prompt was still found
--   doubts, doubted_at         how many signs in a row say that it keeps no prompts at all

local MAX_CONVERSATIONS = 192
local CONVERSATION_SECONDS = 3600
local HOLD_SHARE, MIN_HOLD_SECONDS, MAX_HOLD_SECONDS = 0.4, 2, 45
local MAX_DOUBTS, DOUBT_SECONDS = 2, 600

local function keeps_prompts(backend)
  local record = backend.record
  return record.is_own and ((record.doubts or 0) < MAX_DOUBTS or now > record.doubted_at + DOUBT_SECONDS)
end

local function note_kept(backend, was_kept)
  local record = backend.record
  record.doubts, record.doubted_at = not was_kept and (record.doubts or 0) + 1 or nil, not was_kept and now or nil
end

-- Returns nil where the memory is unknown, or holding it would gain nothing.
local function memory_of(backend)
  return keeps_prompts(backend) and (backend.record.learned_memory or backend.record.memory) or nil
end

-- Returns for how long a session keeps its memory between turns. Tying that to the time that
-- it takes to read the whole memory bounds the share of time that goes to reading it again.
local function hold_seconds(backend)
  local seconds = (memory_of(backend) or 0) * prefill_of(backend) * HOLD_SHARE
  return min(max(seconds, MIN_HOLD_SECONDS), MAX_HOLD_SECONDS)
end

local function is_holding(turn, backend)
  return turn.is_running or (turn.is_held and now - turn.used_at <= hold_seconds(backend))
end

local function turn_of(ticket, tokens)
  return {
    client = ticket.client, priority = ticket.priority, prompt = ticket.prompt, tokens = tokens, used_at = now,
    opening = ticket.opening, opening_tokens = ticket.opening_tokens, is_session = ticket.is_session,
    resident_since = ticket.resident_since, answers_quickly = ticket.answers_quickly,
  }
end

local function size_of(ticket)
  return (ticket.tokens or ticket.prompt) + ticket.reply
end

-- Returns the running turns and the last turns of other conversations, the latter with their `id`.
local function turns_on(backend)
  if not backend.turns then
    local turns, stored = {}, call('HGETALL', 'llm:conversations:' .. backend.id)
    for at, ticket in ipairs(running_on(backend)) do
      turns[at] = turn_of(ticket, size_of(ticket))
      turns[at].is_running = true
    end
    for at = 1, #stored, 2 do
      turns[#turns + 1] = cjson.decode(stored[at + 1])
      turns[#turns].id = stored[at]
    end
    backend.turns = turns
  end
  return backend.turns
end

local function last_turn_of(ticket, backend)
  return ticket.affinity == backend.id and read_json('llm:conversations:' .. backend.id, ticket.conversation)
end

local function save_turn(backend, conversation, turn)
  local key = 'llm:conversations:' .. backend.id
  backend.turns = nil
  if not turn then return call('HDEL', key, conversation) end
  call('HSET', key, conversation, cjson.encode(turn))
  call('EXPIRE', key, CONVERSATION_SECONDS)
  if call('HLEN', key) > MAX_CONVERSATIONS then
    local turns = turns_on(backend)
    table.sort(turns, function(one, other) return one.used_at < other.used_at end)
    for at = 1, MAX_CONVERSATIONS / 3 do call('HDEL', key, turns[at].id or '') end
    backend.turns = nil
  end
end

-- Returns the memory that the chosen turns take together with the ticket, if there is one, and how
-- many of those turns are sessions. An opening that several share is held once.
local function memory_for(ticket, backend, is_chosen)
  local total, sessions, openings = 0, 0, {}
  local function add(turn)
    local shared = openings[turn.opening] and turn.opening_tokens or 0
    total, openings[turn.opening] = total + (backend.record.slot_memory or max(turn.tokens - shared, 0)), true
  end
  if ticket then add(turn_of(ticket, size_of(ticket))) end
  for _, turn in ipairs(turns_on(backend)) do
    if not (ticket and turn.id == ticket.conversation) and is_chosen(turn) then
      add(turn)
      sessions = sessions + (turn.is_session and 1 or 0)
    end
  end
  return total, sessions
end

-- Returns the memory that an engine must have if it is still to know the ticket's last turn.
local function distance_to(last, ticket, backend)
  return (memory_for(ticket, backend, function(turn) return turn.used_at >= last.used_at end))
end

-- Returns the tokens of its prompt that a ticket should find cached there.
local function warm_on(ticket, backend)
  if ticket.affinity ~= backend.id then return 0 end
  local memory = ticket.is_session and memory_of(backend)
  local last = memory and last_turn_of(ticket, backend)
  local evicted = last and max(distance_to(last, ticket, backend) - memory, 0) or 0
  if evicted > 0 and backend.record.slot_memory then return 0 end
  return max(ticket.warm_tokens - evicted, 0)
end

-- Tells whether the prompt would push conversations that are still going on out of the memory.
local function would_evict(ticket, backend)
  local memory, since = memory_of(backend), now - 2 * hold_seconds(backend)
  return memory and memory_for(ticket, backend, function(turn) return turn.used_at >= since end) > 0.9 * memory
end

-- Takes over a conversation's memory for its next turn. A ticket that finds none begins its own.
local function occupy(ticket, backend)
  local home = ticket.affinity and backend_of(ticket.affinity)
  local last = home and last_turn_of(ticket, home)
  local is_exact = ticket.is_session and not ticket.has_dropped_turns and 2 * ticket.warm_tokens >= ticket.prompt
  if last and home == backend and is_exact and backend.record.is_own then
    ticket.distance = distance_to(last, ticket, backend)
  end
  ticket.resident_since = last and home == backend and not ticket.is_cold and last.resident_since or now
  if last then save_turn(home, ticket.conversation, nil) else ticket.conversation = ticket.id end
end

-- A tool's result usually comes soon, and a person's answer does not, unless the last one did.
local function vacate(ticket, backend, stats)
  local turn = turn_of(ticket, stats and stats.prompt + stats.tokens or ticket.tokens or ticket.prompt)
  local read = not stats and ticket.slices and ticket.slices[1]
  if read then turn.is_partly_read, turn.prompt, turn.tokens = true, read, read end
  turn.ends_in_call = stats and stats.ends_in_call or nil
  turn.is_held = stats and (stats.ends_in_call or ticket.answers_quickly) or nil
  save_turn(backend, ticket.conversation, turn)
end

-- Learns from whether a turn found its last one cached. Engines that tell their memory need none of
-- this, except llama.cpp, which may keep more prompts in RAM than it has slots.
local function learn_memory(backend, ticket, stats)
  local record, distance = backend.record, ticket.distance
  if not distance or ticket.loads or (record.memory and not record.slot_memory) then return end
  local latency = 2 * ((record.speed or {}).step or 0)
  local read = stats.cached >= 0 and stats.prompt - stats.cached or max(stats.first_token - latency, 0) / prefill_of(backend)
  local found, memory = (stats.prompt - read) / ticket.warm_tokens, record.learned_memory or record.memory
  if found > 0.85 then
    note_kept(backend, true)
    record.has_missed = nil
    record.kept = max(record.kept or 0, distance)
    if memory and distance > memory then record.learned_memory = distance end
  elseif found < 0.6 and distance < 1.2 * size_of(ticket) then
    note_kept(backend, false) -- Nothing had come between the two turns.
  elseif found < 0.6 and not (memory or record.has_missed) then
    record.has_missed = true -- A changed list of tools misses too, so one miss sets no figure.
  elseif found < 0.6 and distance <= (memory or distance) then
    -- Timing can mislead, so one miss moves neither figure far.
    record.kept = record.kept and (distance < record.kept and 0.9 * record.kept or record.kept)
    record.learned_memory = max(0.9 * distance, 0.8 * (memory or 0), record.kept or 0, record.memory or 0)
  end
end
