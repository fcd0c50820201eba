-- While others are active, a long cold prompt is read in slices, so that they get in between.
-- workers/prompt_slices.py sends them. Each backend reads one such prompt at a time, and its record
-- names that ticket as its `reader`.

local SMALL_TOKENS = 2560 -- no prompt this short is ever sliced, or waits for memory
local SLICE_SECONDS = 0.1
local MIN_SLICE_TOKENS = 256
local MIN_SLICES, MAX_SLICES = 4, 16 -- The engine tokenizes the whole start of the prompt for each.

local function has_reader(backend)
  local reader = backend.record.reader
  return reader and call('SISMEMBER', 'llm:slots:' .. backend.id, reader) == 1
end

-- Returns the tokens of each slice, or nil if the prompt is to go whole.
local function slice_tokens(ticket, backend)
  if not ticket.conversation or ticket.prompt <= SMALL_TOKENS or backend.slots < 2 then return end
  if not keeps_prompts(backend) or not has_loaded(backend, ticket.model) then return end
  local cold = ticket.prompt - warm_on(ticket, backend)
  local size = max(SLICE_SECONDS / prefill_of(backend), MIN_SLICE_TOKENS, cold / MAX_SLICES)
  local is_long = cold > max(SMALL_TOKENS * (ticket.is_session and 1 or 2), MIN_SLICES * size)
  if is_long and (backend.running > 0 or are_others_active(ticket)) then return math.floor(size) end
end

-- Sets the ticket's `slices` to the tokens that are cached already, and those of each slice.
local function begin_reading(ticket, backend)
  local size = not has_reader(backend) and slice_tokens(ticket, backend)
  if size then
    ticket.slices, backend.record.reader = { math.floor(warm_on(ticket, backend)), size }, ticket.id
    store(backend)
  end
end
