-- Describe the queue, in a number of commands that does not grow with its length.
-- ARGV     "1" to list every waiting ticket, then backends
-- Returns  { tickets in all, running on each backend, throughput by model, waiting by model, each
--            model's tickets in order, each backend's record, the time, each process's ETAs }
local detailed = ARGV[1] == '1'

local running, records = {}, {}
for at = 2, #ARGV do
  local backend = backend_of(ARGV[at])
  running[at - 1], records[at - 1] = backend.running, cjson.encode(backend.record)
end

local counts, turns_by_model = {}, {}
for _, lane in ipairs(read_lanes()) do
  counts[lane.model] = (counts[lane.model] or 0) + call('ZCARD', 'llm:line:' .. lane.name)
  turns_by_model[lane.model] = turns_by_model[lane.model] or {}
  if detailed then
    local heads = {}
    for _, head in ipairs(turns_of(lane, 0)) do heads[head.id] = head end
    add_expected_turns(turns_by_model[lane.model], call('ZRANGE', 'llm:line:' .. lane.name, 0, -1), heads)
  end
end

local waiting, orders = {}, {}
for model, turns in pairs(turns_by_model) do
  table.sort(turns)
  for at, turn in ipairs(turns) do turns[at] = string.match(turn, '^%d+ %d+ %d+ (.*)') end
  waiting[#waiting + 1], waiting[#waiting + 2], orders[#orders + 1] = model, counts[model], turns
end

return { call('HLEN', 'llm:tickets'), running, call('HGETALL', 'llm:throughput'), waiting, orders, records, tostring(now), call('HVALS', 'llm:ends') }
