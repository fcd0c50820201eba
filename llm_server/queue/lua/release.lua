-- Remove a ticket, waiting or running, and pass its slot on. A repeat changes nothing.
-- ARGV     ticket id, its cost if nothing was cached, tokens to charge to its key: -1 if the request is not counted;
--          its AttemptStats (see ticket.py), or "" if that says nothing about its backend
local ticket, spent, tokens = load(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if not ticket then return end

local stats = ARGV[4] ~= '' and ticket.backend_id and cjson.decode(ARGV[4]) or nil
if stats then
  local backend = backend_of(ticket.backend_id)
  learn_memory(backend, ticket, stats)
  measure(backend, ticket, stats)
  -- A reply that began before the failure does not show that the backend takes new ones.
  if ticket.started_at > (backend.record.failed_at or now) then close_circuit(backend.record) end
  if not is_lent_by_client(backend, ticket) then backend.record.served = (backend.record.served or 0) + 1 end
  if backend.record.swaps then backend.record.used_at = now end
  store(backend)
end
local saved = stats and stats.cached >= 0 and not ticket.paused and stats.cached or ticket.saved or 0
forget(ticket, max(spent - saved, 0), stats)
for _, account in ipairs(accounts_of(ticket)) do
  if tokens < 0 then
    discharge(ticket.owner, account, ticket.request)
    call('ZREM', 'llm:minute:' .. account, ticket.request)
  else
    correct_charge(account, ticket.request, tokens)
  end
end
grant_free_slots()
