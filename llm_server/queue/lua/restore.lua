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
    local backend = backend_of(ticket.backend)
    find_affinity(ticket)
    classify(ticket)
    if ticket.conversation then
      occupy(ticket, backend)
      remember_affinity(ticket, backend)
    end
    start(ticket, backend, read_share(ticket))
  elseif not known then
    find_affinity(ticket)
    classify(ticket)
    enqueue(ticket)
  elseif known.backend == '' and string.sub(known.lane, 1, #ticket.lane) ~= ticket.lane then
    forget(known, 0)
    known.lane, known.backends, known.max_memory_wait = ticket.lane, ticket.backends, ticket.max_memory_wait
    known.promised = nil
    classify(known)
    enqueue(known)
  elseif known.backend ~= '' then
    local share = read_share(known)
    local cost = ticket.cost - (known.saved or 0)
    share.pending, known.cost, known.reply = share.pending + cost - known.cost, cost, ticket.reply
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
