-- Check a ticket's limits, then run it or queue it. A repeat changes nothing.
-- ARGV     ticket, limits (see ticket.py), today's date
-- Returns  { "running", backend, arrival, its slices } or { "waiting", position, arrival, {}, the
--          seconds to wait for memory }; or, with nothing kept, { a reason, its detail }
local ticket, limits, today = cjson.decode(ARGV[1]), cjson.decode(ARGV[2]), ARGV[3]
local paused = call('EXISTS', 'llm:paused') == 1
local lanes = read_lanes()

local function waiting_ahead(of)
  local count = 0
  for _, lane in ipairs(lanes) do
    if lane.model == of.model and lane.name ~= of.lane then count = count + waiting_in(lane.name, of.priority) end
  end
  return count + waiting_in(of.lane, of.priority)
end

local function result_of(of)
  if of.backend ~= '' then return { 'running', of.backend, of.arrival, of.slices } end
  local gap, longest = memory_pace({ name = of.lane, model = of.model, backends = of.backends })
  if not gap then return { 'waiting', waiting_ahead(of), of.arrival } end
  local position = waiting_in(of.lane, of.priority)
  return { 'waiting', position, of.arrival, {}, math.ceil(min(position * gap, longest)) }
end

local function wait_for_turn()
  enqueue(ticket)
  grant_free_slots(ticket.id)
  return load(ticket.id)
end

-- After a failure it goes to the front. After a pause it goes behind whoever it made way for.
local function take_over()
  local earlier = load(ticket.replaces)
  -- Between the slices of a batch, an engine that swaps must not take its model for unwanted.
  local keeps_model = ticket.reply == 0 and earlier and earlier.backend_id and backend_of(earlier.backend_id).record.swaps
  if earlier then forget(earlier, max(ticket.spent - (earlier.saved or 0), 0)) end
  if ticket.paused and not keeps_model then grant_free_slots() end
  ticket.arrival = not ticket.paused and FRONT or earlier and earlier.arrival ~= FRONT and earlier.arrival or now_stamp
  classify(ticket)
  return wait_for_turn()
end

-- With nobody waiting, taking a slot passes nobody.
local function start_at_once(pool)
  if #lanes > 0 then return end
  local available = available_to(ticket, pool)
  local choice = own_backend_for(ticket, pool) or #available > 0 and choose(ticket, pool, available, {}, 0)
  if not choice or choice.awaited then return end
  local share = read_share(ticket)
  catch_up(share)
  note_placement(ticket, choice)
  if start(ticket, choice.backend, share) == 1 then note_active(ticket, SHARE_SECONDS) end
  return ticket
end

if not call('ZSCORE', 'llm:leases', ticket.owner) then return { 'unknown_owner' } end
local known = load(ticket.id)
if known then return result_of(known) end
find_affinity(ticket)
if ticket.replaces ~= '' then return result_of(take_over()) end

local refusal = over_limit(ticket.key, ticket.holder, limits, today)
if refusal then return refusal end

classify(ticket)
local pool = pool_of(paused and {} or ticket.backends)
local is_full = (#lanes > 0 and waiting_ahead(ticket) or 0) >= limits.waiting
if is_full and #pool.available == 0 then return { 'waiting_full' } end
if is_full then ticket.max_pass_seconds = 0 end
ticket.arrival = now_stamp
local admitted = start_at_once(pool) or wait_for_turn()
if is_full and admitted.backend == '' then
  forget(admitted, 0)
  return { 'waiting_full' }
end
for _, account in ipairs(accounts_of(ticket)) do
  local waived = ticket.has_dropped_turns and 0 or ticket.warm_tokens * limits.waived_share
  charge(ticket.owner, account, ticket.request, max(limits.reserve - waived, 0), now, true)
end
return result_of(admitted)
