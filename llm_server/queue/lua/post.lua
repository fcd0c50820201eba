-- post.lua: put a message into the inbox of one live process, or of all the others.
-- ARGV     sender, recipient or "" for all the others, message
-- Returns  how many got it
local sender, recipient, message = ARGV[1], ARGV[2], ARGV[3]

local delivered = 0
for _, owner in ipairs(call('ZRANGE', 'llm:leases', 0, -1)) do
  if owner == recipient or (recipient == '' and owner ~= sender) then
    call('RPUSH', 'llm:inbox:' .. owner, message)
    delivered = delivered + 1
  end
end
return delivered
