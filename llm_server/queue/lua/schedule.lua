-- Grant what has come due with time, and have replies paused for those who waited long.
-- ARGV     seconds of waiting after which a ticket may have a reply paused; 0 for never
local after = tonumber(ARGV[1])
local PAUSING_MILLISECONDS = 400 -- between rounds: time enough for a pause to free its slot

grant_free_slots()
if after == 0 or call('EXISTS', 'llm:paused', 'llm:pausing') > 0 then return end

-- Only time in a slot counts here, so prompts are left out. Two members who each have one reply of
-- a like length never pause each other.
local function is_far_ahead(running, waiter, service)
  if running.model ~= waiter.model or running.client == waiter.client then return false end
  if now - running.started_at < after then return false end
  local share = read_share(running)
  local lead = share.used + share.pending - running.prompt + (running.saved or 0) - service
  return lead >= 4 * max(waiter.reply, 1) or (lead > 0 and running_of(running) >= running_of(waiter) + 2)
end

-- A reply that loses nothing goes first, the oldest of them. Of the others, the youngest loses least.
local function is_better_victim(one, other)
  if one.pause_cost ~= other.pause_cost then return one.pause_cost == 'nothing' end
  return (one.started_at < other.started_at) == (one.pause_cost == 'nothing')
end

local function victim_for(pool, waiter, service)
  -- Only a session frees memory, and equals take turns at that between their turns.
  local found, needs_memory = nil, waiter.is_cold and lacks_memory(waiter, pool)
  for _, backend in ipairs(pool.all) do
    -- A slot is no use on an engine that must first be emptied to load another model.
    local is_of_use = has_loaded(backend, waiter.model) and takes_model(backend, waiter.model, pool)
    for _, running in ipairs(is_of_use and running_on(backend) or {}) do
      if running.pause_cost ~= 'refused' and (not found or is_better_victim(running, found))
        and (running.is_session or not needs_memory) and not is_lent_by_client(backend, running)
        and (is_lent_by_client(backend, waiter) or running.priority > waiter.priority
          or (running.priority == waiter.priority and not needs_memory and is_far_ahead(running, waiter, service))) then
        found = running
      end
    end
  end
  return found
end

local function would_get_the_slot(waiter, pool)
  if #available_to(waiter, pool) > 0 then return false end -- it is waiting by choice
  if waiter.is_cold and #pool.available > 0 and not lacks_memory(waiter, pool) then return false end
  local reserve = running_of(waiter) > 0 and reserve_from(waiter, pool) or 0
  return reserve == 0 or not is_held_back(waiter, pool, reserve, 1)
end

for _, lane in ipairs(read_lanes()) do
  local pool = pool_of(lane.backends)
  for _, turn in ipairs(turns_of(lane, LOOKAHEAD)) do
    local waiter = load(turn.id)
    if now - (waiter.since or now) >= after and would_get_the_slot(waiter, pool) then
      call('SET', 'llm:pausing', 1, 'PX', PAUSING_MILLISECONDS)
      local share = read_share(waiter)
      local running = victim_for(pool, waiter, share.used + share.pending)
      if not running then break end -- those behind it have no better claim
      ask_to_pause(running, false)
      waiter.max_pass_seconds = 0
      save(waiter)
    end
  end
end
