-- A prompt's slices have been read, so the next long prompt may begin.
-- ARGV     ticket id; "1" if the engine was seen to keep its slices, "0" if not, else ""
local ticket = load(ARGV[1])
local backend = ticket and ticket.backend_id and backend_of(ticket.backend_id)
if not backend then return end

ticket.slices = nil
save(ticket)
if ARGV[2] ~= '' then note_kept(backend, ARGV[2] == '1') end
store(backend)
grant_free_slots()
