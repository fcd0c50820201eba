-- Describe the queue, in a number of commands that does not grow with its length.
-- ARGV     "1" to list every waiting ticket, then backends
-- Returns  { tickets in all, running on each backend, throughput by model, waiting by model, each
--            model's tickets in order, each backend's record, the time, each process's ETAs, the lanes
--            that wait for memory as MemoryLine in snapshot.py }
local detailed = ARGV[1] == '1'

local function ids_in_order(turns)
  table.sort(turns)
  for at, turn in ipairs(turns) do turns[at] = string.match(turn, '^%d+ %d+ %d+ (.*)') end
  return turns
end

local counts, turns_by_model, memory_lines, memory_waiters = {}, {}, {}, {}
for _, lane in ipairs(read_lanes()) do
  local count, gap, longest = call('ZCARD', 'llm:line:' .. lane.name), memory_pace(lane)
  counts[lane.model] = (counts[lane.model] or 0) + count
  turns_by_model[lane.model] = turns_by_model[lane.model] or {}
  local turns = gap and {} or turns_by_model[lane.model]
  if detailed then
    local heads = {}
    for _, head in ipairs(turns_of(lane, 0)) do heads[head.id] = head end
    add_expected_turns(turns, call('ZRANGE', 'llm:line:' .. lane.name, 0, -1), heads)
  end
  if gap then
    memory_lines[#memory_lines + 1] = cjson.encode({ lane.model, count, gap, longest, ids_in_order(turns) })
    for _, pair in ipairs(lane.backends) do memory_waiters[pair[1]] = (memory_waiters[pair[1]] or 0) + count end
  end
end

local running, records = {}, {}
for at = 2, #ARGV do
  local backend = backend_of(ARGV[at])
  local used, sessions
  if memory_of(backend) then
    used, sessions = memory_for(nil, backend, function(turn) return is_holding(turn, backend) end)
  end
  backend.record.memory_use = used and { memory_of(backend), used, sessions, memory_waiters[ARGV[at]] or 0 }
  running[at - 1], records[at - 1] = backend.running, cjson.encode(backend.record)
end

local waiting, orders = {}, {}
for model, turns in pairs(turns_by_model) do
  waiting[#waiting + 1], waiting[#waiting + 2], orders[#orders + 1] = model, counts[model], ids_in_order(turns)
end

return {
  call('HLEN', 'llm:tickets'), running, call('HGETALL', 'llm:throughput'), waiting, orders, records, tostring(now),
  call('HVALS', 'llm:ends'), memory_lines,
}
