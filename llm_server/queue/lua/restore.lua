-- Make Redis agree with a process about its tickets. A repeat changes nothing.
-- A missing ticket is put back as it was. A waiting one whose backends changed moves to their lane.
-- A running one gets its present cost, and what a pause would lose.
-- ARGV     owner, lease seconds, seconds to pause if Redis has lost the owner (0 on a first start),
--          tickets, unwritten charges as [key, request, tokens, seconds ago, only set aside]
local owner, lease, pause = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])

if call('ZADD', 'llm:leases', 'NX', now + lease, owner) == 1 and pause > 0 then
  -- The other processes were probably lost too, and what they are running must be counted first.
  call('SET', 'llm:paused', now + pause, 'NX')
end

for _, ticket in ipairs(cjson.decode(ARGV[4])) do
  local known = load(ticket.id)
  if not known and ticket.backend ~= '' then
    start(ticket, backend_of(ticket.backend), read_share(ticket))
  elseif not known then
    find_affinity(ticket)
    enqueue(ticket)
  elseif known.backend == '' and known.lane ~= ticket.lane then
    forget(known, 0)
    known.lane, known.backends = ticket.lane, ticket.backends
    enqueue(known)
  elseif known.backend ~= '' then
    local share = read_share(known)
    share.pending, known.cost = share.pending + ticket.cost - known.cost, ticket.cost
    if ticket.pause_cost ~= known.asked_at_cost then known.pause_cost = ticket.pause_cost end
    write_share(share)
    save(known)
    take_turn(known, share)
  end
end

for _, owed in ipairs(cjson.decode(ARGV[5])) do
  charge(owner, owed[1], owed[2], owed[3], now - owed[4], owed[5])
end
grant_free_slots()
