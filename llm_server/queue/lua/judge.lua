-- judge.lua: what a request has found out about a backend's health.
-- ARGV     backend, a Finding (see backends.py), seconds that the backend asked to be left alone
local backend, finding, asked = backend_of(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local record = backend.record
local LONGEST_REST, LONGEST_ASKED = 30, 300

if finding == 'failed' or finding == 'hung' then
  if now >= (record.rest_until or 0) then -- requests that fail together count once
    record.strikes = (record.strikes or 0) + 1
    record.rest_until = now + min(2 ^ record.strikes, LONGEST_REST)
  end
  record.rest_until = max(record.rest_until, now + min(asked, LONGEST_ASKED))
  record.failures = (record.failures or 0) + 1
  record.struck_at, record.hung = now, record.hung or finding == 'hung' or nil
elseif finding == 'answering' then
  record.hung = nil
elseif record.strikes == 1 and not record.hung then
  clear_strikes(record)
end
store(backend)
grant_free_slots()
