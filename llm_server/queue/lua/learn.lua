-- Keep what a sample of a backend has shown.
-- ARGV     backend, its slots, notes for the next sampler, its cache hit rate or "", how many tickets
--          to call back because they wait inside the engine
local backend, slots, hit_rate, surplus = backend_of(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[4]), tonumber(ARGV[5])
local record = backend.record
local NOTES_SECONDS = 86400

call('SET', 'llm:notes:' .. backend.id, ARGV[3], 'EX', NOTES_SECONDS)
record.hit_rate = hit_rate or record.hit_rate
if record.learned then record.learned, record.slots = slots, slots end
store(backend)

if surplus > 0 then
  local running = running_on(backend)
  table.sort(running, function(one, other) return one.started_at > other.started_at end)
  for at = 1, min(surplus, #running) do
    if running[at].pause_cost ~= 'refused' then ask_to_pause(running[at], true) end
  end
end
grant_free_slots()
