-- The files in lib/ stand before every script, this one first. Each begins with the
-- keys that it keeps, all of which start with "llm:".
--
--   tickets            hash    id -> ticket, as ticket.py describes it
--   leases             zset    owner, scored by when its lease ends
--   owned:<owner>      hash    ticket id -> its backend, or "" while it waits
--   inbox:<owner>      list    grants, pauses, questions and answers for that process
--   held:<holder>      set     tickets that count against one address or key
--   paused             string  nothing is granted until a beat after this time
--   pausing            string  exists just after replies were asked to pause
--   default            string  the model for requests that name none
--   throttle:<name>    string  uses in the current window

local call = redis.call
local min, max = math.min, math.max

local FRONT = '0000000000000000' -- the arrival of a ticket that has waited its turn once already

local time = call('TIME')
local now = time[1] + time[2] / 1e6
local now_stamp = string.format('%010d%06d', time[1], time[2])

local function read_json(key, field)
  local stored = call('HGET', key, field)
  return stored and cjson.decode(stored)
end

local function load(id)
  return read_json('llm:tickets', id)
end

local function save(ticket)
  call('HSET', 'llm:tickets', ticket.id, cjson.encode(ticket))
end

local function layout_of(owner)
  return string.match(owner, '^(%w+)%-')
end

local function send_to(owner, message)
  call('RPUSH', 'llm:inbox:' .. owner, cjson.encode(message))
end

-- A running average, which the first value sets.
local function average_in(average, value, weight)
  return average and average + weight * (value - average) or value
end

-- A hash that is full becomes "<key>:old", so that between one and two such generations are kept.
local HASHES_PER_GENERATION = 4096

local function age_if_full(key)
  if call('HLEN', key) >= HASHES_PER_GENERATION then call('RENAME', key, key .. ':old') end
end

-- Returns the values that either generation has for these fields, in their order.
local function look_up_all(key, fields)
  if #fields == 0 then return {} end
  local recent, older, found = call('HMGET', key, unpack(fields)), call('HMGET', key .. ':old', unpack(fields)), {}
  for at = 1, #fields do found[#found + 1] = recent[at] or older[at] or nil end
  return found
end
