-- Tell Redis what SQL now holds for some keys. A repeat changes nothing.
-- ARGV     owner, today's date, a list of an Account (see request_log.py) with { key, day, written, seed }: the
--          requests that they now include and, to seed a key, { lasts, minute: { request: age } }
local owner, today = ARGV[1], ARGV[2]

for _, entry in ipairs(cjson.decode(ARGV[3])) do
  local quota = 'llm:quota:' .. entry.key
  local stored = call('HMGET', quota, 'uses', 'day', 'tokens', 'earned', 'spent')
  -- Totals only grow, so of two reports that cross, the larger is the later.
  local uses = max(entry.uses, tonumber(stored[1]) or 0)
  local tokens = max(
    entry.day == today and entry.tokens_today or 0,
    stored[2] == today and tonumber(stored[3]) or 0
  )
  local earned, spent = max(entry.earned, tonumber(stored[4]) or 0), max(entry.spent, tonumber(stored[5]) or 0)
  call('HSET', quota, 'uses', uses, 'day', today, 'tokens', tokens, 'earned', earned, 'spent', spent)
  call('EXPIRE', quota, 2 * DAY)
  for _, request in ipairs(entry.written) do discharge(owner, entry.key, request) end
  if entry.seed then
    call('HSET', quota, 'seeded_until', now + entry.seed.lasts)
    for request, age in pairs(entry.seed.minute) do
      call('ZADD', 'llm:minute:' .. entry.key, 'NX', now - age, request)
    end
    call('EXPIRE', 'llm:minute:' .. entry.key, 60)
  end
end
