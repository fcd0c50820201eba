-- Remembers where each conversation is cached. cluster/prefix_hashes.py explains the hashes.
--
--   prefixes, prefixes:old   hash    hash of a prompt's start -> "its tokens backend"
--   suffixes, suffixes:old   hash    hash of its last passage -> "its prefix profile backend"

local HASHES_PER_GENERATION = 4096

local function look_up(key, hashes)
  if #hashes == 0 then return end
  local recent = call('HMGET', key, unpack(hashes))
  local older = call('HMGET', key .. ':old', unpack(hashes))
  for at = 1, #hashes do
    local found = recent[at] or older[at]
    if found then return string.match(found, '^(%x*) (.*)') end
  end
end

-- Returns the share of a prompt that stands before the turns that its client has dropped.
local function share_in_common(prefix_profile, earlier)
  if string.sub(prefix_profile, 1, 2) ~= string.sub(earlier, 1, 2) then return 0.5 end
  local steps, same = max((#prefix_profile - 2) / 3, 1), 0
  while same < steps and string.sub(prefix_profile, 1, 5 + 3 * same) == string.sub(earlier, 1, 5 + 3 * same) do
    same = same + 1
  end
  return (same + 0.5) / steps
end

-- Sets a new ticket's `affinity` and its `warm_tokens` there. Only its longest hashes are kept.
local function find_affinity(ticket)
  local tokens, affinity = look_up('llm:prefixes', ticket.prefix_hashes)
  if not affinity then
    local earlier
    earlier, affinity = look_up('llm:suffixes', ticket.suffix_hashes)
    if affinity then tokens, ticket.has_dropped_turns = ticket.prompt * share_in_common(ticket.prefix_profile, earlier), true end
  end
  if affinity then ticket.affinity, ticket.warm_tokens = backend_of(affinity).id, min(tonumber(tokens), ticket.prompt) end
  ticket.prefix_hashes, ticket.suffix_hashes = { ticket.prefix_hashes[1] }, { ticket.suffix_hashes[1] }
end

local function remember(key, hash, value)
  if not hash then return end
  call('HSET', key, hash, value)
  if call('HLEN', key) >= HASHES_PER_GENERATION then call('RENAME', key, key .. ':old') end
end

local function remember_affinity(ticket, backend)
  remember('llm:prefixes', ticket.prefix_hashes[1], string.format('%d %s', ticket.prompt, backend.id))
  remember('llm:suffixes', ticket.suffix_hashes[1], ticket.prefix_profile .. ' ' .. backend.id)
end

local function warm_on(ticket, backend)
  return ticket.affinity == backend.id and ticket.warm_tokens or 0
end
