-- Add a process's view of a backend to the others', and let one of them sample it.
-- ARGV     owner, backend, seconds between samples, the owner's Silent counts there (see backends.py)
-- Returns  nil if another has just sampled it; else { everyone's Silent counts, running, 1 if any
--          ticket waits for it, slots, the last sampler's notes }
--
--   silent:<backend>   hash    owner -> [until when it holds, its counts]
--   sampled:<backend>  string  exists until the next sample is due
--   notes:<backend>    string  see learn.lua
local owner, backend, interval = ARGV[1], backend_of(ARGV[2]), tonumber(ARGV[3])
local views = 'llm:silent:' .. backend.id

call('HSET', views, owner, cjson.encode({ now + 2 * interval, cjson.decode(ARGV[4]) }))
call('EXPIRE', views, math.ceil(2 * interval))
if not call('SET', 'llm:sampled:' .. backend.id, 1, 'NX', 'PX', math.floor(900 * interval)) then return false end

local silent, awaited = {}, 0
local stored = call('HGETALL', views)
for at = 1, #stored, 2 do
  local view = cjson.decode(stored[at + 1])
  if view[1] < now then
    call('HDEL', views, stored[at])
  else
    for kind, count in ipairs(view[2]) do silent[kind] = (silent[kind] or 0) + count end
  end
end
for _, lane in ipairs(read_lanes()) do
  if serves(lane, backend) and has_loaded(backend, lane.model) and not memory_pace(lane) then awaited = 1 end
end
return { silent, backend.running, awaited, backend.slots or 0, call('GET', 'llm:notes:' .. backend.id) or '' }
