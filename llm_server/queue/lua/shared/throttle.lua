-- Count one use of something that is allowed so often in a fixed window.
-- ARGV     name, limit, window seconds
-- Returns  0, or the seconds to wait
local key, limit, window = 'llm:throttle:' .. ARGV[1], tonumber(ARGV[2]), ARGV[3]

local uses = call('INCR', key)
if uses == 1 then call('EXPIRE', key, window) end
return uses > limit and max(call('TTL', key), 1) or 0
