-- Enter, renew or withdraw a loan.
-- ARGV     backend, tunnel, its LoanEntry (see lending/backend.py) or "" to withdraw it, seconds for which
--          it counts as connected, "1" if the tunnel is new and takes over from any other,
--          the most loans for one key
-- Returns  1, or 0 if another tunnel has taken over or the key has no room for the loan
--
--   loans              hash    backend -> tunnel, entry, lasts_until
local backend, tunnel, entry, max_per_key = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[6])

-- Disconnected loans count too, or new names could fill the registry. They give way to a new one.
local function make_room()
  local of_key, count, spare = backend:match('^.*:'), 0, nil
  for _, other in ipairs(call('HKEYS', 'llm:loans')) do
    if other:sub(1, #of_key) == of_key then
      count = count + 1
      if now >= read_json('llm:loans', other).lasts_until then spare = other end
    end
  end
  return count < max_per_key or (spare and call('HDEL', 'llm:loans', spare))
end

local known = read_json('llm:loans', backend)
if known and known.tunnel ~= tunnel and ARGV[5] ~= '1' and now < known.lasts_until then return 0 end
if (not known or known.entry == '') and tonumber(ARGV[4]) == 0 then return 0 end
if not known and not make_room() then return 0 end

call('HSET', 'llm:loans', backend, cjson.encode({ tunnel = tunnel, entry = entry, lasts_until = now + ARGV[4] }))
return 1
