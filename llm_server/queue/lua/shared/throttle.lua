-- Count uses of something that is allowed so often in a fixed window.
-- ARGV     name, limit, window seconds, uses
-- Returns  0, or the seconds to wait
local key, limit, window = 'llm:throttle:' .. ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])

local uses, left = call('INCRBY', key, ARGV[4]), call('TTL', key)
if uses == tonumber(ARGV[4]) or left > window then -- It is new, or the clock has stepped back.
  left = window
  call('EXPIRE', key, window)
end
return uses > limit and max(left, 1) or 0
