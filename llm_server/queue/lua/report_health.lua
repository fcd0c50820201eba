-- Report what a request has found out about a backend's health.
-- ARGV     backend, a HealthEvent (see backends.py), seconds that the backend asked to be left alone,
--          the client whose request may have been the cause, or ""
local backend, event, retry_after = backend_of(ARGV[1]), ARGV[2], tonumber(ARGV[3])
local record = backend.record
local MAX_OPEN_SECONDS, MAX_RETRY_AFTER = 30, 300

-- A client whose request may have caused the failure is heard only once a minute.
if ARGV[4] ~= '' and not call('SET', 'llm:throttle:suspect:' .. backend.id .. ':' .. ARGV[4], 1, 'NX', 'EX', 60) then return end

if event == 'failed' or event == 'hung' then
  if now >= (record.open_until or 0) then -- requests that fail together count once
    record.trips = (record.trips or 0) + 1
    record.open_until = now + min(2 ^ record.trips, MAX_OPEN_SECONDS)
  end
  record.open_until = max(record.open_until, now + min(retry_after, MAX_RETRY_AFTER))
  record.failures = (record.failures or 0) + 1
  record.failed_at, record.hung = now, record.hung or event == 'hung' or nil
elseif event == 'suspect' then
  record.suspected_at = now
elseif event == 'answering' then
  record.hung = nil
elseif event == 'recovered' or event == 'blameless' and record.trips == 1 and not record.hung then
  close_circuit(record)
end
store(backend)
grant_free_slots()
