-- Remembers where each conversation is cached. cluster/prefix_hashes.py explains the hashes.
--
--   prefixes, prefixes:old   hash    hash of a prompt's start -> "its tokens, conversation, backend"
--   suffixes, suffixes:old   hash    hash of its last passage, or of the id that its client gives it
--                                    -> "its prefix profile, conversation, backend"

local function look_up(key, hashes)
  return string.match(look_up_all(key, hashes)[1] or '', '^(%x*) (%S+) (.*)')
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

-- Sets a new ticket's `conversation`, its `affinity` and its `warm_tokens` there. Only its longest
-- hashes are kept.
local function find_affinity(ticket)
  local tokens, conversation, affinity = look_up('llm:prefixes', ticket.prefix_hashes)
  if not affinity then
    tokens, conversation, affinity = look_up('llm:suffixes', ticket.suffix_hashes)
    if affinity then tokens = ticket.prompt * share_in_common(ticket.prefix_profile, tokens) end
    if not affinity and ticket.session_hash ~= '' then
      tokens, conversation, affinity = look_up('llm:suffixes', { ticket.session_hash })
      tokens = 0
    end
    ticket.has_dropped_turns = affinity and true
  end
  ticket.conversation = conversation or ticket.prefix_hashes[1] and ticket.id
  ticket.affinity, ticket.warm_tokens = affinity and backend_of(affinity).id, min(tonumber(tokens) or 0, ticket.prompt)
  ticket.prefix_hashes, ticket.suffix_hashes = { ticket.prefix_hashes[1] }, { ticket.suffix_hashes[1] }
end

local function remember(key, hash, value)
  if not hash or hash == '' then return end
  call('HSET', key, hash, value)
  age_if_full(key)
end

local function remember_affinity(ticket, backend)
  local where = ' ' .. ticket.conversation .. ' ' .. backend.id
  remember('llm:prefixes', ticket.prefix_hashes[1], string.format('%d', ticket.prompt) .. where)
  remember('llm:suffixes', ticket.suffix_hashes[1], ticket.prefix_profile .. where)
  remember('llm:suffixes', ticket.session_hash, where)
end
