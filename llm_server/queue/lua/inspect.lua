-- Make sure that what Redis holds is in our layout, and whole. If it is not, and no
-- process of another layout is using it, empty it: every process then restores its own part.
-- ARGV     layout, with which our owners' names begin; seconds to pause if it had to be emptied
-- Returns  "foreign" if it must be left alone, "emptied" if a key had gone missing, else "whole"
--
--   layout             string  of the processes that are using the other keys
local layout, pause = ARGV[1], tonumber(ARGV[2])
local stored = call('GET', 'llm:layout')

-- Another program may use the same prefix. A name that ends in a colon stands for all under it.
local OUR_KEYS = [[
  active: alerts backends clocks conversations: default endings endings: ends held: homes homes:
  inbox: lanes layout leases line: loans minute: notes: owes: owned: pace paused pausing placed: placements
  prefixes prefixes: prompts: quota: ranks: running: sampled: share: shared: silent: slots:
  suffixes suffixes: throttle: throughput tickets turn-of: turns: unwritten:
]]

local function total(command, prefix, names)
  local sum = 0
  for _, name in ipairs(names) do sum = sum + call(command, prefix .. name) end
  return sum
end

local function is_whole()
  local tickets, lanes = call('HLEN', 'llm:tickets'), call('HKEYS', 'llm:lanes')
  for _, lane in ipairs(lanes) do
    local turns = call('ZCARD', 'llm:turns:' .. lane)
    if turns == 0 or turns ~= call('HLEN', 'llm:turn-of:' .. lane) then return false end
  end
  local running = total('SCARD', 'llm:slots:', call('HKEYS', 'llm:backends'))
  return tickets == running + total('ZCARD', 'llm:line:', lanes)
    and tickets == total('HLEN', 'llm:owned:', call('ZRANGE', 'llm:leases', 0, -1))
end

local ours = false
for _, owner in ipairs(call('ZRANGEBYSCORE', 'llm:leases', now, '+inf')) do
  local its = layout_of(owner)
  -- The first release names no layout, and gives way to none.
  if not its and stored == layout then call('DEL', 'llm:layout') end
  if not its or (its ~= layout and stored ~= layout) then return 'foreign' end
  ours = ours or its == layout
end
if stored == layout and is_whole() then return 'whole' end

local is_ours = {}
for name in string.gmatch(OUR_KEYS, '%S+') do is_ours[name] = true end
for _, key in ipairs(call('KEYS', 'llm:*')) do
  if is_ours[string.match(key, '^llm:([^:]*:?)')] then call('DEL', key) end
end
call('SET', 'llm:layout', layout)
if ours or stored == layout then call('SET', 'llm:paused', now + pause) end
return stored == layout and 'emptied' or 'whole'
