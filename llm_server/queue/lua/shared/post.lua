-- Put a message into the inbox of one live process, or of all the others.
-- ARGV     sender, recipient or "" for all the others, message
-- Returns  how many got it
local sender, recipient, message = ARGV[1], ARGV[2], ARGV[3]

if string.match(recipient, '%-command') then -- it has no lease, and may have stopped waiting
  call('RPUSH', 'llm:inbox:' .. recipient, message)
  call('EXPIRE', 'llm:inbox:' .. recipient, 10)
  return 1
end

local delivered = 0
for _, owner in ipairs(call('ZRANGEBYSCORE', 'llm:leases', now, '+inf')) do
  if owner == recipient or (recipient == '' and owner ~= sender and layout_of(owner) == layout_of(sender)) then
    call('RPUSH', 'llm:inbox:' .. owner, message)
    delivered = delivered + 1
  end
end
return delivered
