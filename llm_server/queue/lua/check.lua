-- Check whether a caller is at a limit. Nothing is written.
-- ARGV     key id or "", holder, limits (see ticket.py), today's date
-- Returns  { a reason, its detail }, or nil
return over_limit(ARGV[1], ARGV[2], cjson.decode(ARGV[3]), ARGV[4])
