-- Decides where a ticket should run, and whether that is worth waiting for.
--
--   placements         string  how many tickets have had a choice of backends

local NOISE_SECONDS, NOISE_SHARE = 0.025, 0.2 -- costs this close count as equal
local FUTURE_TURNS = 3 -- over which a chat's move to a faster backend may pay for itself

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
  local costs, at_affinity = {}, 0
  for _, backend in ipairs(pool.all) do
    if backend.id == ticket.affinity then at_affinity = usual_seconds(ticket, backend, pool) end
  end
  for _, backend in ipairs(pool.all) do
    local reading, writing = seconds_on(ticket, backend, pool)
    local usual = usual_seconds(ticket, backend, pool)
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
  local stale = ticket.replaces == '' and due_for_a_try(ticket, available, costs, best)
  if stale then return { backend = stale, exploring = true } end
  local can_wait = best.record.speed and ticket.arrival ~= FRONT
  return { backend = best, awaited = can_wait and worth_waiting_for(ticket, pool, costs, best, awaiting, unseen) }
end

local function note_placement(ticket, choice)
  local backend, record = choice.backend, choice.backend.record
  if ticket.prefix_hashes[1] then
    -- This is what it should find cached. A mere try leaves its affinity as it was.
    ticket.cached = not (ticket.has_dropped_turns and ticket.affinity == backend.id) and warm_on(ticket, backend) or nil
    if not (choice.exploring and ticket.affinity) then remember_affinity(ticket, backend) end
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
