-- List the loans, and forget those that have long been disconnected.
-- Returns  a StoredLoan (see shared_store.py) for each
local KNOWN_SECONDS = 600

local found = {}
for _, backend in ipairs(call('HKEYS', 'llm:loans')) do
  local loan = read_json('llm:loans', backend)
  if now - loan.lasts_until > KNOWN_SECONDS then
    call('HDEL', 'llm:loans', backend)
  else
    local reputation = call('GET', 'llm:shared:reputation:' .. backend) or ''
    found[#found + 1] = { backend, loan.entry, now < loan.lasts_until and 1 or 0, reputation }
  end
end
return found
