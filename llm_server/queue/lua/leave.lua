-- A process that is stopping gives up its lease and all that it holds.
-- ARGV     owner
forget_owner(ARGV[1])
grant_free_slots()
