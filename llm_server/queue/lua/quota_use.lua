-- Read a key's use, as its limits see it. Nothing is written.
-- ARGV     key id, today's date
-- Returns  { uses, tokens today, requests in progress, tokens set aside for those }, or nil if unseeded
local use = use_of(ARGV[1], ARGV[2])
return use and { use.uses, use.tokens, use.running, use.held }
