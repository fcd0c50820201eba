-- lend.lua: enter, renew or withdraw a loan.
-- ARGV     backend, tunnel, its Entry (see lending/backend.py) or "" to forget it, seconds for which
--          it counts as connected, "1" if the tunnel is new and takes over from any other
-- Returns  1, or 0 if another tunnel has taken over
--
--   loans              hash    backend -> tunnel, entry, lasts_until
local backend, tunnel, entry = ARGV[1], ARGV[2], ARGV[3]
local known = read_json('llm:loans', backend)
if known and known.tunnel ~= tunnel and ARGV[5] ~= '1' and now < known.lasts_until then return 0 end

if entry == '' then
  call('HDEL', 'llm:loans', backend)
else
  call('HSET', 'llm:loans', backend, cjson.encode({ tunnel = tunnel, entry = entry, lasts_until = now + ARGV[4] }))
end
return 1
