-- Remove a ticket, waiting or running, and pass its slot on. A repeat changes nothing.
-- ARGV     ticket id, its true cost, tokens to charge to its key: -1 if the request is not counted;
--          its AttemptStats (see ticket.py), or "" if that says nothing about its backend
local ticket, spent, tokens = load(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
if not ticket then return end

if ARGV[4] ~= '' and ticket.backend_id then
  local backend = backend_of(ticket.backend_id)
  measure(backend, ticket, cjson.decode(ARGV[4]))
  -- A reply that began before the failure does not show that the backend takes new ones.
  if ticket.started_at > (backend.record.failed_at or now) then close_circuit(backend.record) end
  if backend.record.swaps then backend.record.used_at = now end
  store(backend)
end
forget(ticket, spent)
if ticket.key ~= '' and tokens < 0 then
  discharge(ticket.owner, ticket.key, ticket.request)
  call('ZREM', 'llm:minute:' .. ticket.key, ticket.request)
elseif ticket.key ~= '' then
  correct_charge(ticket.key, ticket.request, tokens)
end
grant_free_slots()
