-- homes.lua: where each conversation is cached. cluster/placement.py explains the two kinds of mark.
--
--   homes, homes:old       hash    mark of a prompt's start -> "its tokens backend"
--   endings, endings:old   hash    the same for a mark of its ending

local HOMES_PER_GENERATION = 4096

local function look_up(key, marks)
  if #marks == 0 then return end
  local recent = call('HMGET', key, unpack(marks))
  local older = call('HMGET', key .. ':old', unpack(marks))
  for at = 1, #marks do
    local found = recent[at] or older[at]
    if found then return string.match(found, '^(%d+) (.*)') end
  end
end

-- Gives a new ticket its `home` and its `warm` tokens there. Only its deepest marks are kept.
local function find_home(ticket)
  local tokens, home = look_up('llm:homes', ticket.marks)
  if not home then
    tokens, home = look_up('llm:endings', ticket.endings)
    -- Old turns were dropped. What stood before them is still cached, but its length is unknown.
    if home then tokens, ticket.slid = tokens / 2, true end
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
  local value = string.format('%d %s', ticket.prompt, backend.id)
  remember('llm:homes', ticket.marks[1], value)
  remember('llm:endings', ticket.endings[1], value)
end

local function warm_on(ticket, backend)
  return ticket.home == backend.id and ticket.warm or 0
end

