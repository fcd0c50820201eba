-- Decides where a ticket should run, and whether that is worth waiting for.
--
--   placements         string  how many tickets have had a choice of backends

local NOISE_SECONDS, NOISE_SHARE = 0.025, 0.2 -- costs this close count as equal
local EVICTION_READS = 10 -- A chat that is evicted evicts the next when it returns, and so on.
local PROBATION_GAP = 5 -- placements elsewhere between two on a backend that is on probation
local FUTURE_TURNS = 3 -- over which a chat's move to a faster backend may pay for itself

-- A ticket that does not fit blocks those behind it, or small ones would pass it for ever.
local function fits_beside_others(ticket, backend, pool)
  local context = (backend.record.shared_context or {})[ticket.model]
  if not context or backend.running == 0 then return true end
  local held = ticket.size or 0
  for _, other in ipairs(running_on(backend)) do
    if other.model == ticket.model then held = held + (other.size or 0) end
  end
  pool.closed = pool.closed or {}
  pool.closed[backend] = pool.closed[backend] or held > context
  return not pool.closed[backend]
end

-- A lent backend is on probation from the start, before any process has registered it.
local function is_on_probation(backend)
  return string.sub(backend.id, 1, 5) == 'lent:' and not backend.record.is_proven
end

local function has_proven(backends)
  for _, backend in ipairs(backends) do
    if not is_on_probation(backend) then return true end
  end
end

-- Beside proven backends it runs one reply at a time, and while they have room it gets only a few.
local function limit_probation(available, pool)
  for at = #available, 1, -1 do
    local backend = available[at]
    if is_on_probation(backend) and has_proven(pool.all) then
      local passed = (tonumber(call('GET', 'llm:placements')) or 0) - (backend.record.tried or 0)
      if backend.running > 0 or (passed < PROBATION_GAP and has_proven(available)) then table.remove(available, at) end
    end
  end
  return available
end

-- A member's own GPU takes their ticket whenever it has a slot, whoever else waits.
local function own_backend_for(ticket, pool)
  for _, backend in ipairs(#ticket.own_backends > 0 and pool.available or {}) do
    if is_lent_by_client(backend, ticket) and takes_model(backend, ticket.model, pool)
      and fits_beside_others(ticket, backend, pool) then
      return { backend = backend }
    end
  end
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
      and fits_beside_others(ticket, backend, pool) and admits(backend, ticket, pool) then
      available[#available + 1] = backend
    end
  end
  return limit_probation(available, pool), held_back
end

local function is_near(cost, best, slack)
  return cost <= best + slack * (NOISE_SECONDS + NOISE_SHARE * best)
end

-- Returns the seconds to read the prompt and to write the reply, with the delay that each causes to
-- the backend's other replies. Without that delay every chat would leave a busy backend, and run cold.
local function seconds_on(ticket, backend, pool)
  local speed, others = speed_of(backend, pool), min(backend.running, backend.slots - 1)
  local reading = speed.prefill * (ticket.prompt - warm_on(ticket, backend)) * (1 + others)
  local writing = speed.latency + ticket.reply * (speed.base + speed.slope * (1 + 2 * others))
  return reading, writing
end

-- Returns what each later turn would take there, whatever the load happens to be now.
local function usual_seconds(ticket, backend, pool)
  local speed = speed_of(backend, pool)
  return speed.latency + ticket.reply * speed.step
end

local function costs_of(ticket, pool)
  local costs, at_affinity, at_home = {}, 0, math.huge
  for _, backend in ipairs(pool.all) do
    if backend.id == ticket.affinity then
      local reading, writing = seconds_on(ticket, backend, pool)
      at_affinity, at_home = usual_seconds(ticket, backend, pool), reading + writing
    end
  end
  for _, backend in ipairs(pool.all) do
    local reading, writing = seconds_on(ticket, backend, pool)
    local usual = usual_seconds(ticket, backend, pool)
    local is_rival = backend.id ~= ticket.affinity and writing < at_home
    if is_rival and ticket.conversation and ticket.prompt > SMALL_TOKENS and not ticket.is_session and would_evict(ticket, backend) then
      reading = reading * EVICTION_READS
    end
    if not is_near(at_affinity, usual, 2) then reading = max(reading - FUTURE_TURNS * (at_affinity - usual), 0) end
    local record = backend.record
    -- An unmeasured backend is assumed to be fast, but costs at least what its first reply has taken.
    local so_far = not record.speed and backend.running > 0 and now - (record.busy_since or now) or 0
    costs[backend] = max(reading + writing, so_far) + (has_loaded(backend, ticket.model) and 0 or LOAD_SECONDS)
  end
  return costs
end

-- Among the cheapest backends, picks the one that has the prompt cached, or else the least loaded.
local function best_of(ticket, available, costs)
  local cheapest, best = math.huge, nil
  for _, backend in ipairs(available) do cheapest = min(cheapest, costs[backend]) end
  for _, backend in ipairs(available) do
    if backend.id == ticket.affinity and is_near(costs[backend], cheapest, 2) then return backend end
    backend.load = backend.running / backend.slots
    if is_near(costs[backend], cheapest, 1) and (not best or backend.load < best.load
      or (backend.load == best.load and (backend.record.newcomer or 0) < (best.record.newcomer or 0))) then
      best = backend
    end
  end
  return best
end

-- An idle backend is tried now and then, so that its figures stay true. That happens less often if the
-- try would cost much, or if the chat is cached elsewhere.
local function due_for_a_try(ticket, available, costs, best)
  local placements
  for _, backend in ipairs(available) do
    local record, rarity = backend.record, ticket.affinity and 2 or 1
    local pause = max(5 * rarity, 30 * (costs[backend] - costs[best]))
    if backend ~= best and backend.running == 0 and now - (record.tried_at or now) > pause then
      placements = placements or tonumber(call('GET', 'llm:placements')) or 0
      if placements - (record.tried or 0) >= 20 * rarity then return backend end
    end
  end
end

-- Returns a full backend that is worth waiting for. `awaiting` counts the tickets ahead that wait for
-- each, and `unseen` those that wait further down the line than anyone looks.
local function worth_waiting_for(ticket, pool, costs, offered, awaiting, unseen)
  local best, least
  for _, backend in ipairs(pool.all) do
    if backend.running >= backend.slots and backend.record.speed then
      local ahead = (awaiting[backend] or 0) + unseen * backend.slots / pool.slots
      local wait = (ahead + 1) * speed_of(backend, pool).hold / backend.slots
      local total = wait + costs[backend]
      -- It gives up once it has lost what it stood to gain, or the estimate has proved far wrong.
      local max_pass_seconds = min(costs[offered] - costs[backend], 2 + 4 * wait, ticket.max_pass_seconds)
      if now - (ticket.passed_at or now) < max_pass_seconds and not is_near(costs[offered], total, 0.5)
        and (not least or total < least) then
        best, least = backend, total
      end
    end
  end
  return best
end

-- Returns { backend: the best available, awaited: a better one that is full, exploring }.
local function choose(ticket, pool, available, awaiting, unseen)
  if #ticket.backends == 1 then return { backend = available[1] } end
  for _, backend in ipairs(available) do
    if backend.record.trips and not pool.last_resort then return { backend = backend } end
  end
  local costs = costs_of(ticket, pool)
  local best = best_of(ticket, available, costs)
  local stale = ticket.replaces == '' and not (ticket.is_session and not ticket.is_cold and memory_of(best))
    and due_for_a_try(ticket, available, costs, best)
  if stale then return { backend = stale, exploring = true } end
  local can_wait = best.record.speed and ticket.arrival ~= FRONT
  return { backend = best, awaited = can_wait and worth_waiting_for(ticket, pool, costs, best, awaiting, unseen) }
end

local function note_placement(ticket, choice)
  local backend, record = choice.backend, choice.backend.record
  if ticket.conversation then
    local warm = warm_on(ticket, backend)
    ticket.cached = not (ticket.has_dropped_turns and ticket.affinity == backend.id) and warm or nil
    -- A share goes by the work that is really done. A reply that was paused has paid for its prompt.
    ticket.saved = ticket.paused and 0 or math.floor(min(warm, ticket.cost - 1))
    ticket.cost = ticket.cost - ticket.saved
    begin_reading(ticket, backend)
    note_admission(ticket, backend)
    occupy(ticket, backend)
    -- A mere try leaves a chat's affinity as it was.
    local is_try = choice.exploring and ticket.affinity and not (ticket.is_session and memory_of(backend))
    if not is_try then remember_affinity(ticket, backend) end
  end
  ticket.exploring = choice.exploring
  if record.swaps then note_model(ticket, backend) end
  if #ticket.backends == 1 and not record.trips and not record.swaps then return end
  if not is_being_tested(backend) then record.half_open_ticket = record.trips and ticket.id end
  record.tried, record.tried_at = call('INCR', 'llm:placements'), now
  if ticket.affinity ~= backend.id then record.newcomer = record.tried end
  if backend.running == 0 then record.busy_since = now end
  store(backend)
end
