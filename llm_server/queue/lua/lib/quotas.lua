-- A key's use is what SQL had when last told, plus the requests that have not reached
-- SQL yet.
--
--   quota:<key>        hash    uses, day, tokens; credit earned and spent; seeded_until: when SQL must be asked again
--   unwritten:<key>    hash    request id -> "tokens day", and " held" while that is only set aside
--   owes:<owner>       set     "key request" for each of its unwritten requests
--   minute:<key>       zset    request id, scored by arrival

local DAY = 86400

local function charge(owner, key, request, tokens, at, is_held)
  call('HSET', 'llm:unwritten:' .. key, request, string.format('%d %d%s', tokens, at / DAY, is_held and ' held' or ''))
  call('SADD', 'llm:owes:' .. owner, key .. ' ' .. request)
  call('ZREMRANGEBYSCORE', 'llm:minute:' .. key, '-inf', now - 60)
  call('ZADD', 'llm:minute:' .. key, 'NX', at, request)
  call('EXPIRE', 'llm:minute:' .. key, 60)
end

local function correct_charge(key, request, tokens)
  local day = string.match(call('HGET', 'llm:unwritten:' .. key, request) or '', ' (%d+)')
  if day then call('HSET', 'llm:unwritten:' .. key, request, string.format('%d %s', tokens, day)) end
end

local function discharge(owner, key, request)
  call('HDEL', 'llm:unwritten:' .. key, request)
  call('SREM', 'llm:owes:' .. owner, key .. ' ' .. request)
end

-- Returns { uses, tokens today, running, held: tokens set aside, written: the tokens that SQL has, credit },
-- or nil if SQL must be asked.
local function use_of(key, today)
  local stored = call('HMGET', 'llm:quota:' .. key, 'seeded_until', 'uses', 'day', 'tokens', 'earned', 'spent')
  if (tonumber(stored[1]) or 0) < now then return end
  local use = { uses = tonumber(stored[2]), tokens = stored[3] == today and tonumber(stored[4]) or 0, running = 0, held = 0 }
  use.written, use.credit = use.tokens, max(stored[5] - stored[6], 0)
  for _, entry in ipairs(call('HVALS', 'llm:unwritten:' .. key)) do
    local tokens, day, held = string.match(entry, '(%d+) (%d+)(.*)')
    tokens = tonumber(day) == math.floor(now / DAY) and tokens or 0 -- a request counts on the day it came
    if held == '' then
      use.uses, use.tokens = use.uses + 1, use.tokens + tokens
    else
      use.running, use.held = use.running + 1, use.held + tokens
    end
  end
  return use
end

local function over_quota(key, limits, today)
  if limits.uses < 0 and limits.daily_tokens < 0 and limits.per_minute < 0 then return end
  if call('EXISTS', 'llm:paused') == 1 then return { 'recounting' } end
  local use = use_of(key, today)
  if not use then return { 'unseeded' } end
  if limits.uses >= 0 and use.uses + use.running >= limits.uses then return { 'uses' } end
  -- SQL has already taken from the credit whatever it has written beyond the daily tokens.
  local allowed = max(limits.daily_tokens, use.written) + use.credit
  if limits.daily_tokens >= 0 and use.tokens + use.held >= allowed then
    return { use.tokens >= allowed and 'daily_tokens' or 'set_aside' }
  end
  if limits.per_minute >= 0 then
    for _, request in ipairs(call('ZRANGEBYSCORE', 'llm:minute:' .. key, '(' .. now + 1, '+inf')) do
      call('ZADD', 'llm:minute:' .. key, now, request) -- The clock has stepped back.
    end
    -- One more fits once the request that many from the end is a minute old.
    local from_end = -max(limits.per_minute, 1)
    local at = call('ZRANGE', 'llm:minute:' .. key, from_end, from_end, 'WITHSCORES')[2]
    local wait = limits.per_minute == 0 and 60 or at and at + 60 - now or 0
    if wait > 0 then return { 'per_minute', min(math.ceil(wait), 60) } end
  end
end

local function accounts_of(ticket)
  return ticket.key == '' and {} or { ticket.key, ticket.key_account ~= '' and ticket.key_account or nil }
end

-- Returns why one more request cannot be taken, as { reason, detail }, or nil if it can. A reason
-- that is the key's own, and not its member's, begins with "key:".
local function over_limit(key, holder, limits, today)
  local refusal = over_quota(key, limits, today)
    or limits.held >= 0 and call('SCARD', 'llm:held:' .. holder) >= limits.held and { 'held' }
  if refusal or limits.of_key == cjson.null then return refusal end
  refusal = over_limit(limits.of_key.holder, limits.of_key.holder, limits.of_key, today)
  if refusal and refusal[1] ~= 'unseeded' and refusal[1] ~= 'recounting' then refusal[1] = 'key:' .. refusal[1] end
  return refusal
end
