-- Take one process's troubles, and say which of all troubles are to be told now.
-- ARGV     { name: [what to say, what to say on recovery, seconds that it must first last] }
-- Returns  the messages, which only this process hears
--
--   alerts             hash    name -> since, seen_at, recovery, is_told; episodes
local CALM_SECONDS = 8 -- without a trouble, after which it is over
local FLAPPING_EPISODES, FLAPPING_CALM_SECONDS, FORGOTTEN_SECONDS = 3, 300, 900
local messages = {}

for name, told in pairs(cjson.decode(ARGV[1])) do
  local alert = read_json('llm:alerts', name) or { episodes = 0 }
  alert.since, alert.seen_at, alert.recovery = alert.since or now, now, told[2]
  if not alert.is_told and now - alert.since >= told[3] then
    alert.is_told, alert.episodes = true, alert.episodes + 1
    local warning = alert.episodes >= FLAPPING_EPISODES and ' This keeps happening, so its end is told only after five calm minutes.'
    messages[#messages + 1] = told[1] .. (warning or '')
  end
  call('HSET', 'llm:alerts', name, cjson.encode(alert))
end

for _, name in ipairs(call('HKEYS', 'llm:alerts')) do
  local alert = read_json('llm:alerts', name)
  local calm = now - alert.seen_at
  local is_flapping = alert.is_told and alert.episodes >= FLAPPING_EPISODES
  if alert.since and calm >= (is_flapping and FLAPPING_CALM_SECONDS or CALM_SECONDS) then
    if alert.is_told then messages[#messages + 1] = alert.recovery end
    alert.since, alert.is_told = nil
    call('HSET', 'llm:alerts', name, cjson.encode(alert))
  elseif calm >= FORGOTTEN_SECONDS then
    call('HDEL', 'llm:alerts', name)
  end
end
return messages
