-- While others are active, a long cold prompt is read in slices, so that they get in between.
-- workers/prompt_slices.py sends them. Until they end, the ticket's `slices` holds the tokens that are
-- cached so far, and those of each slice.

local SMALL_TOKENS = 2560 -- no prompt this short is ever sliced, or waits for memory
local SLICE_SECONDS = 0.1
local MIN_SLICE_TOKENS = 256
local MIN_SLICES, MAX_SLICES = 4, 16 -- The engine tokenizes the whole start of the prompt for each.

-- Tells whether a session of that priority or a better one is being read there.
local function has_reader(backend, priority)
  for _, other in ipairs(running_on(backend)) do
    if other.slices and other.is_session and other.priority <= priority then return true end
  end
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

local function begin_reading(ticket, backend)
  local size = slice_tokens(ticket, backend)
  ticket.slices = size and { math.floor(warm_on(ticket, backend)), size }
end
