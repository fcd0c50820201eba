-- homes.lua: where each conversation is cached. cluster/placement.py explains marks and ladders.
--
--   homes, homes:old       hash    mark of a prompt's start -> "its tokens backend"
--   endings, endings:old   hash    mark of its ending -> "its ladder backend"

local HOMES_PER_GENERATION = 4096

local function look_up(key, marks)
  if #marks == 0 then return end
  local recent = call('HMGET', key, unpack(marks))
  local older = call('HMGET', key .. ':old', unpack(marks))
  for at = 1, #marks do
    local found = recent[at] or older[at]
    if found then return string.match(found, '^(%x*) (.*)') end
  end
end

-- The share of a prompt that stands before the turns that its client has dropped.
local function share_in_common(ladder, earlier)
  if string.sub(ladder, 1, 2) ~= string.sub(earlier, 1, 2) then return 0.5 end
  local rungs, same = max((#ladder - 2) / 3, 1), 0
  while same < rungs and string.sub(ladder, 1, 5 + 3 * same) == string.sub(earlier, 1, 5 + 3 * same) do
    same = same + 1
  end
  return (same + 0.5) / rungs
end

-- Gives a new ticket its `home` and its `warm` tokens there. Only its deepest marks are kept.
local function find_home(ticket)
  local tokens, home = look_up('llm:homes', ticket.marks)
  if not home then
    local earlier
    earlier, home = look_up('llm:endings', ticket.endings)
    if home then tokens, ticket.slid = ticket.prompt * share_in_common(ticket.ladder, earlier), true end
  end
  if home then ticket.home, ticket.warm = backend_of(home).id, min(tonumber(tokens), ticket.prompt) end
  ticket.marks, ticket.endings = { ticket.marks[1] }, { ticket.endings[1] }
end

local function remember(key, mark, value)
  if not mark then return end
  call('HSET', key, mark, value)
  if call('HLEN', key) >= HOMES_PER_GENERATION then call('RENAME', key, key .. ':old') end
end

local function remember_home(ticket, backend)
  remember('llm:homes', ticket.marks[1], string.format('%d %s', ticket.prompt, backend.id))
  remember('llm:endings', ticket.endings[1], ticket.ladder .. ' ' .. backend.id)
end

local function warm_on(ticket, backend)
  return ticket.home == backend.id and ticket.warm or 0
end

