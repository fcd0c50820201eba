-- Count the replies that are being written for people beside a ticket, on its backend.
-- ARGV     ticket id
local ticket, people = load(ARGV[1]), 0
for _, other in ipairs(ticket and ticket.backend_id and running_on(backend_of(ticket.backend_id)) or {}) do
  if other.id ~= ticket.id and not other.is_agent then people = people + 1 end
end
return people
