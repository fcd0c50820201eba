-- Look for a prompt's start among a caller's recent prompts, and remember this one.
-- ARGV     the caller; hashes of the prompt's starts, longest first; { hash: what to remember of it }.
--          accounts/prompt_cache.py explains them.
-- Returns  what is remembered of the longest start that was found, or nil
--
--   prompts:<caller>, prompts:<caller>:old    hash    hash -> "when it was sent, what was given"
local KEPT_SECONDS = 3600
local key = 'llm:prompts:' .. ARGV[1]

local found
for _, value in ipairs(look_up_all(key, cjson.decode(ARGV[2]))) do
  local sent_at, rest = string.match(value, '(%d+) (.*)')
  if not found and now - sent_at <= KEPT_SECONDS then found = rest end
end

local fields = {}
for hash, value in pairs(cjson.decode(ARGV[3])) do
  fields[#fields + 1] = hash
  fields[#fields + 1] = time[1] .. ' ' .. value
end
if #fields == 0 then return found end
call('HSET', key, unpack(fields))
call('EXPIRE', key, KEPT_SECONDS)
age_if_full(key)
return found
