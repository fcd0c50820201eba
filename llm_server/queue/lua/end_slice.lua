-- One more slice of a prompt has been read.
-- ARGV     ticket id
-- Returns  how many replies are being written for people on its backend
local ticket, people = load(ARGV[1]), 0
if not (ticket and ticket.backend_id) then return 0 end

if ticket.slices then -- A restart of Redis loses them.
  ticket.slices[1] = min(ticket.slices[1] + ticket.slices[2], ticket.prompt)
  save(ticket)
end
for _, other in ipairs(running_on(backend_of(ticket.backend_id))) do
  if other.id ~= ticket.id and not (other.is_agent or other.slices) then people = people + 1 end
end
return people
