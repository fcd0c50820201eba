-- Add members to a set, and renew its expiry.
-- ARGV     name, seconds, the members as JSON
local key = 'llm:shared:' .. ARGV[1]

for _, member in ipairs(cjson.decode(ARGV[3])) do call('SADD', key, member) end
call('EXPIRE', key, ARGV[2])
