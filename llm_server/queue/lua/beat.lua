-- Renew a lease, free what dead processes held, and end a pause that is over.
-- ARGV     owner, lease seconds, grace seconds, { model: [requests, seconds, tokens] } since its
--          last beat, "1" to list its tickets
-- Returns  the owner's tickets as id, backend, ...; or nil if Redis does not know the owner
--
--   throughput         hash    model -> recent requests, seconds and tokens
local owner, lease, grace = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local AVERAGED_REQUESTS = 64

local expiry = call('ZSCORE', 'llm:leases', owner)
if not expiry then return false end

-- If this process has missed beats, Redis may have stalled, and then the others have missed theirs.
if now - (expiry - lease) > grace then
  for _, other in ipairs(call('ZRANGEBYSCORE', 'llm:leases', '-inf', now + grace)) do
    call('ZADD', 'llm:leases', now + grace, other)
  end
end
if expiry - lease > now + 1 then -- The clock has stepped back, so nothing may wait for its old time.
  for _, other in ipairs(call('ZRANGEBYSCORE', 'llm:leases', now + lease, '+inf')) do call('ZADD', 'llm:leases', now + lease, other) end
  for _, id in ipairs(call('HKEYS', 'llm:backends')) do
    local backend = backend_of(id)
    close_circuit(backend.record)
    store(backend)
    call('DEL', 'llm:conversations:' .. id)
  end
  call('SET', 'llm:paused', now, 'XX')
  call('DEL', 'llm:pausing')
end
call('ZADD', 'llm:leases', now + lease, owner)
for _, dead in ipairs(call('ZRANGEBYSCORE', 'llm:leases', '-inf', now)) do forget_owner(dead) end

if now >= (tonumber(call('GET', 'llm:paused')) or math.huge) then call('DEL', 'llm:paused') end
grant_free_slots()

for model, sums in pairs(cjson.decode(ARGV[4])) do
  local old = cjson.decode(call('HGET', 'llm:throughput', model) or '[0,0,0]')
  local weight = min(1, AVERAGED_REQUESTS / max(old[1], 1))
  for at = 1, 3 do sums[at] = sums[at] + old[at] * weight end
  call('HSET', 'llm:throughput', model, cjson.encode(sums))
end

return ARGV[5] == '1' and call('HGETALL', 'llm:owned:' .. owner) or {}
