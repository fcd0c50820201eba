-- survey.lua: describe the queue, in a number of commands that does not grow with its length.
-- ARGV     "1" to list every waiting ticket, then backends
-- Returns  { tickets in all, running on each backend, pace as model, sums, ...,
--            { model, waiting, line, turns } for each lane, each backend's record, the time,
--            what each process expects of its running replies }
local detailed = ARGV[1] == '1'

local running, records = {}, {}
for at = 2, #ARGV do
  local backend = backend_of(ARGV[at])
  running[at - 1], records[at - 1] = backend.running, cjson.encode(backend.record)
end

local lanes = read_lanes()
for at, lane in ipairs(lanes) do
  lanes[at] = {
    lane.model,
    call('ZCARD', 'llm:line:' .. lane.name),
    detailed and call('ZRANGE', 'llm:line:' .. lane.name, 0, -1) or {},
    detailed and call('HVALS', 'llm:turn-of:' .. lane.name) or {},
  }
end

return { call('HLEN', 'llm:tickets'), running, call('HGETALL', 'llm:pace'), lanes, records, tostring(now), call('HVALS', 'llm:ends') }
