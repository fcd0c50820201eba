-- Say how long a prompt should rest after a slice, so that people's replies are written at full speed.
-- An agent's reply earns it no rest, since agents as a whole lose more by that than they gain.
-- ARGV     ticket id
-- Returns  milliseconds
local SHARE, MAX_SHARE = 0.5, 2 -- of the time that a slice takes, for each such reply and for all
local ticket = load(ARGV[1])
local backend = ticket and ticket.slices and backend_of(ticket.backend_id)
if not backend then return 0 end

local people = 0
for _, other in ipairs(running_on(backend)) do
  if other.id ~= ticket.id and not other.is_agent then people = people + 1 end
end
-- The slice's own time would include its wait behind other prompts.
return 1000 * min(people * SHARE, MAX_SHARE) * ticket.slices[2] * prefill_of(backend)
