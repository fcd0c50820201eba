-- Measures how fast each backend has lately been. A record's `speed` holds running averages:
--
--   latency            seconds to the first token of a short prompt
--   prefill            seconds for each uncached token of a long one
--   step, load         seconds for each token of a reply, and how many replies ran meanwhile
--   load_load, load_step       their products, from which follows what one more reply costs
--   hold               seconds for which a ticket keeps its slot
--   read, cached       prompt tokens, and how many of those were cached

local LONG_PROMPT = 256
local UNMEASURED = { step = 0.025, hold = 5 }
local TOKENS_READ_PER_STEP = 150 -- until a long prompt has been seen
local FASTEST_PREFILL = 1e-5
local DOUBLING_LOAD = 16 -- a step is taken to double at this load, until loads have varied enough

-- Waiting behind other prompts only ever adds time, so a quick sample is believed sooner.
local function average_in_low(average, value, is_fresh_start)
  return average_in(average, value, is_fresh_start and 1 or value < (average or 0) and 0.3 or 0.1)
end

-- `stats` is an AttemptStats from ticket.py.
local function measure(backend, ticket, stats)
  local speed = backend.record.speed or {}
  backend.record.speed = speed
  local weight = ticket.exploring and 1 or 0.15

  local cached = stats.cached >= 0 and stats.cached or ticket.cached and min(ticket.cached, stats.prompt)
  local uncached = stats.prompt - (cached or 0)
  if ticket.loads then -- the time went to loading the model
    cached = nil
  elseif uncached < LONG_PROMPT then
    speed.latency = average_in_low(speed.latency, stats.first_token, ticket.exploring)
  elseif cached and (stats.cached >= 0 or uncached > cached) then -- A mere guess may be far off.
    local seconds = max(stats.first_token - (speed.latency or 0), 0)
    speed.prefill = average_in_low(speed.prefill, seconds / uncached, ticket.exploring)
  end
  if cached then
    speed.read, speed.cached = average_in(speed.read, stats.prompt, 0.05), average_in(speed.cached, cached, 0.05)
  end

  if stats.tokens > 1 then
    local step = (stats.seconds - stats.first_token) / (stats.tokens - 1)
    local load = (ticket.load + backend.running) / 2
    speed.step, speed.load = average_in(speed.step, step, weight), average_in(speed.load, load, weight)
    speed.load_load = average_in(speed.load_load, load * load, weight)
    speed.load_step = average_in(speed.load_step, load * step, weight)
  end
  speed.hold = average_in(speed.hold, stats.seconds, ticket.exploring and 1 or 0.1)
end

-- Fits the seconds of a step as `base + slope * load`: a least-squares line, drawn toward the usual.
local function step_line(speed)
  if not speed.step then return UNMEASURED.step, UNMEASURED.step / DOUBLING_LOAD end
  local usual, prior_weight = speed.step / (speed.load + DOUBLING_LOAD), 4
  local spread = max(speed.load_load - speed.load * speed.load, 0)
  local slope = (speed.load_step - speed.load * speed.step + prior_weight * usual) / (spread + prior_weight)
  slope = min(max(slope, usual / 2), speed.step / (speed.load + 1))
  return speed.step - slope * speed.load, slope
end

local function prefill_of(backend)
  local speed = backend.record.speed or {}
  return max(speed.prefill or (speed.step or UNMEASURED.step) / TOKENS_READ_PER_STEP, FASTEST_PREFILL)
end

local function fastest_of(pool)
  local fastest, best
  for _, backend in ipairs(pool.all) do
    local speed = backend.record.speed
    if speed and speed.step and (not best or speed.step < best) then fastest, best = backend, speed.step end
  end
  return fastest
end

-- A backend that was never measured is assumed to be as fast as the best, so that it gets its chance.
local function speed_of(backend, pool)
  if not backend.speed then
    local like = backend.record.speed and backend or fastest_of(pool)
    local speed = like and like.record.speed or {}
    local base, slope = step_line(speed)
    backend.speed = {
      base = base,
      slope = slope,
      step = speed.step or base,
      latency = speed.latency or base,
      prefill = prefill_of(like or backend),
      hold = speed.hold or UNMEASURED.hold,
    }
  end
  return backend.speed
end
