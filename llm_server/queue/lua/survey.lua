-- survey.lua: describe the queue, in a number of commands that does not grow with its length.
-- ARGV     "1" to list every waiting ticket, then backends
-- Returns  { tickets in all, running on each backend, pace as model, sums, ...,
--            { model, waiting, line, turns } for each lane }
local detailed = ARGV[1] == '1'

local running = {}
for at = 2, #ARGV do running[at - 1] = call('SCARD', 'llm:slots:' .. ARGV[at]) end

local lanes, stored = {}, call('HGETALL', 'llm:lanes')
for at = 1, #stored, 2 do
  local name = stored[at]
  lanes[#lanes + 1] = {
    cjson.decode(stored[at + 1]).model,
    call('ZCARD', 'llm:line:' .. name),
    detailed and call('ZRANGE', 'llm:line:' .. name, 0, -1) or {},
    detailed and call('HVALS', 'llm:turn-of:' .. name) or {},
  }
end

return { call('HLEN', 'llm:tickets'), running, call('HGETALL', 'llm:pace'), lanes }
