-- An engine that holds one model at a time finishes that model's work before it loads
-- another, unless someone has waited too long. Its record has
--
--   swaps, current             the model that it was last given
--   loaded                     model -> true, as it last told; it may have room for several
--   switched_at, used_at       when it was last given a model to load, and last had work
--   left_at                    model -> when it last gave way

local SWITCH_SECONDS = 30
local MIN_TURN_SECONDS = 1 -- so that a load is for more than one request
local LOAD_SECONDS = 10 -- what a load is taken to cost

local function has_loaded(backend, model)
  local record = backend.record
  if not record.swaps or record.current == model then return true end
  return record.loaded and record.current and record.loaded[record.current] and record.loaded[model]
end

local function serves(lane, backend)
  for _, pair in ipairs(lane.backends) do
    if backend_of(pair[1]) == backend then return true end
  end
end

-- Returns the best priority that waits for a loaded model, and the other models that are wanted,
-- each as { model, priority, since }.
local function demands_on(backend)
  local staying, demands = nil, {}
  for _, lane in ipairs(read_lanes()) do
    local turns = serves(lane, backend) and turns_of(lane, 16) or {}
    if turns[1] and has_loaded(backend, lane.model) then
      staying = min(staying or math.huge, turns[1].priority)
    elseif turns[1] then
      local demand = demands[lane.model] or { model = lane.model, priority = math.huge, since = now }
      demand.priority = min(demand.priority, turns[1].priority)
      for _, turn in ipairs(turns) do demand.since = min(demand.since, turn.arrival / 1e6) end
      demands[lane.model] = demand
    end
  end
  return staying, demands
end

-- Returns { model: the one to load when the engine is idle, is_due: the loaded one gets no more }.
-- The models that wait share SWITCH_SECONDS, so that the last of them waits no longer than that.
local function next_switch(backend)
  local record, staying, demands = backend.record, demands_on(backend)
  local oldest, urgent, count = nil, nil, 0
  for model, demand in pairs(demands) do
    demand.since, count = max(demand.since, (record.left_at or {})[model] or 0), count + 1
    if not oldest or demand.since < oldest.since then oldest = demand end
    if not urgent or demand.priority < urgent.priority
      or (demand.priority == urgent.priority and demand.since < urgent.since) then urgent = demand end
  end
  if not oldest then return { is_wanted = staying } end
  local turn, waited = now - (record.switched_at or 0), now - oldest.since
  if min(turn, waited) >= SWITCH_SECONDS / count or (waited >= SWITCH_SECONDS and turn >= MIN_TURN_SECONDS) then
    return { model = oldest.model, is_due = true }
  end
  if staying and staying <= urgent.priority then return { is_wanted = true } end
  return { model = urgent.model, is_due = staying ~= nil }
end

local function takes_model(backend, model, pool)
  if not backend.record.swaps then return true end
  pool.switches = pool.switches or {}
  local switch = pool.switches[backend] or next_switch(backend)
  pool.switches[backend] = switch
  if has_loaded(backend, model) then return not switch.is_due end
  return backend.running == 0 and not switch.is_wanted and (switch.model or model) == model
end

local function note_model(ticket, backend)
  local record = backend.record
  if not has_loaded(backend, ticket.model) then
    record.left_at = record.left_at or {}
    if record.current then record.left_at[record.current] = now end
    record.loaded, record.switched_at, ticket.loads = nil, now, true
  end
  record.current, record.used_at = ticket.model, now
end

-- What a probe saw counts only if nothing has happened since.
local function note_loaded(backend, models, probed_at)
  local record = backend.record
  if probed_at < (record.switched_at or 0) then return end
  record.loaded = {}
  for _, model in ipairs(models) do record.loaded[model] = true end
  local is_settled = backend.running == 0 and probed_at > (record.used_at or 0)
  if is_settled and not record.loaded[record.current or ''] then record.current = models[1] end
end
