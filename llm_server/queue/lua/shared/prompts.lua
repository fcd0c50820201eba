-- Remember a caller's prompt, and list those that came before it.
-- ARGV     the caller, then an entry for each checkpoint (see accounts/prompt_cache.py)
-- Returns  the caller's earlier entries
--
--   prompts:<caller>   zset    entry, scored by when it was last sent
local KEPT_SECONDS, MAX_ENTRIES = 3600, 256
local key = 'llm:prompts:' .. ARGV[1]

call('ZREMRANGEBYSCORE', key, '-inf', now - KEPT_SECONDS)
local earlier = call('ZRANGE', key, 0, -1)
for at = 2, #ARGV do call('ZADD', key, now, ARGV[at]) end
call('ZREMRANGEBYRANK', key, 0, -MAX_ENTRIES - 1)
call('EXPIRE', key, KEPT_SECONDS)
return earlier
