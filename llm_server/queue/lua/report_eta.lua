-- Note when a process's running replies should end.
-- ARGV     owner, { backend: [seconds from now] }
--
--   ends               hash    owner -> { at, seconds: as given }
if call('ZSCORE', 'llm:leases', ARGV[1]) then
  call('HSET', 'llm:ends', ARGV[1], cjson.encode({ at = now, seconds = cjson.decode(ARGV[2]) }))
end
