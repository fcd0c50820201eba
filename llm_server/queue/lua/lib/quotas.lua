-- quotas.lua: a key's use is what SQL had when last told, plus the requests that have not reached
-- SQL yet.
--
--   quota:<key>        hash    uses, day, tokens; seeded_until: when SQL must be asked again
--   unwritten:<key>    hash    request id -> tokens
--   owes:<owner>       set     "key request" for each of its unwritten requests
--   minute:<key>       zset    request id, scored by arrival

local function charge(owner, key, request, tokens, at)
  call('HSET', 'llm:unwritten:' .. key, request, tokens)
  call('SADD', 'llm:owes:' .. owner, key .. ' ' .. request)
  call('ZREMRANGEBYSCORE', 'llm:minute:' .. key, '-inf', now - 60)
  call('ZADD', 'llm:minute:' .. key, 'NX', at, request)
  call('EXPIRE', 'llm:minute:' .. key, 60)
end

local function discharge(owner, key, request)
  call('HDEL', 'llm:unwritten:' .. key, request)
  call('SREM', 'llm:owes:' .. owner, key .. ' ' .. request)
end

