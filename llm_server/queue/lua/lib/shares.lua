-- Decides whose turn it is. A lane holds the waiting tickets that can use the same backends for
-- the same model. Its sorted sets are ordered by member, so every field is padded.
--
--   lanes              hash    lane -> its model and backends, while anything waits in it
--   line:<lane>        zset    "priority client arrival id cost" for each ticket
--   turns:<lane>       zset    "priority service arrival id" for each client's oldest ticket
--   turn-of:<lane>     hash    "priority client " -> its member of turns
--   share:<model>:<priority>:<client>
--                      hash    used: tokens it was served; pending: estimates for what is running
--   ranks:<model>:<client>
--                      hash    user -> the earliest rank of its next ticket
--   clocks             hash    "model:priority" -> the service at which a newcomer starts

local SHARE_SECONDS = 600
local LOOKAHEAD = 16 -- tickets down a lane

local function client_prefix(ticket)
  return string.format('%06d %s ', ticket.priority, ticket.client)
end

local function format_turn(priority, service, arrival, id)
  return string.format('%06d %016.0f %s %s', priority, service, arrival, id)
end

local function entry_of(ticket)
  return string.format('%s%s %s %d', client_prefix(ticket), ticket.rank or ticket.arrival, ticket.id, ticket.cost)
end

-- Users behind one key take turns in its line. A rank stands there in place of the arrival: just
-- behind the head of the line, or behind the user's last ticket by as much as that costs.
local function rank_among_users(ticket)
  if ticket.user == '' or ticket.arrival == FRONT or ticket.rank then return end
  local prefix, key = client_prefix(ticket), 'llm:ranks:' .. ticket.model .. ':' .. ticket.client
  local head = call('ZRANGEBYLEX', 'llm:line:' .. ticket.lane, '(' .. prefix .. FRONT .. '~', '(' .. prefix .. '~', 'LIMIT', 0, 1)[1]
  local start = head and string.match(head, '(%d+) %S+ %d+$') + 1 or tonumber(now_stamp)
  local rank = max(start, tonumber(call('HGET', key, ticket.user)) or 0)
  ticket.rank = string.format('%016.0f', rank)
  call('HSET', key, ticket.user, string.format('%.0f', rank + max(ticket.cost, 2)))
  call('EXPIRE', key, SHARE_SECONDS)
end

local function read_share(ticket)
  local class = ticket.model .. ':' .. ticket.priority
  local key = 'llm:share:' .. class .. ':' .. ticket.client
  local clock = tonumber(call('HGET', 'llm:clocks', class)) or 0
  local stored = call('HMGET', key, 'used', 'pending')
  local used, pending = tonumber(stored[1]) or clock, tonumber(stored[2]) or 0
  return { key = key, class = class, clock = clock, used = used, pending = pending }
end

local function write_share(share)
  call('HSET', share.key, 'used', share.used, 'pending', share.pending)
  call('EXPIRE', share.key, SHARE_SECONDS)
end

-- Idle time banks no credit: a client with nothing waiting catches up with the clock.
local function catch_up(share)
  share.used = max(share.used, share.clock - share.pending)
end

-- Gives the client's oldest waiting ticket in this lane the turn that its service has earned.
local function take_turn(ticket, share)
  local lane, prefix = ticket.lane, client_prefix(ticket)
  local previous = call('HGET', 'llm:turn-of:' .. lane, prefix)
  if previous then call('ZREM', 'llm:turns:' .. lane, previous) end
  local oldest = call('ZRANGEBYLEX', 'llm:line:' .. lane, '[' .. prefix, '(' .. prefix .. '~', 'LIMIT', 0, 1)[1]
  if oldest then
    local arrival, id = string.match(oldest, '(%d+) (%S+) %d+$')
    if ticket.user ~= '' then arrival = load(id).arrival end -- a rank means nothing beside other clients
    local service = arrival == FRONT and 0 or max(share.used + share.pending, 0)
    local turn = format_turn(ticket.priority, service, arrival, id)
    call('ZADD', 'llm:turns:' .. lane, 0, turn)
    call('HSET', 'llm:turn-of:' .. lane, prefix, turn)
  elseif previous then
    call('HDEL', 'llm:turn-of:' .. lane, prefix)
    if call('EXISTS', 'llm:line:' .. lane) == 0 then call('HDEL', 'llm:lanes', lane) end
  end
end

local function has_turn(ticket)
  return call('HEXISTS', 'llm:turn-of:' .. ticket.lane, client_prefix(ticket)) == 1
end

local function waiting_in(lane, priority)
  local worse = priority < 999999 and string.format('(%06d', priority + 1) or '+'
  return call('ZLEXCOUNT', 'llm:line:' .. lane, '-', worse)
end

local function read_lanes()
  local stored, lanes = call('HGETALL', 'llm:lanes'), {}
  for at = 1, #stored, 2 do
    local lane = cjson.decode(stored[at + 1])
    lane.name = stored[at]
    lanes[#lanes + 1] = lane
  end
  return lanes
end

local function is_awaited(model)
  for _, lane in ipairs(read_lanes()) do
    if lane.model == model then return true end
  end
end

local function comes_before(one, other)
  if one.priority ~= other.priority then return one.priority < other.priority end
  -- Service is not comparable between models, so those that share a backend go by arrival.
  if one.model == other.model and one.service ~= other.service then return one.service < other.service end
  if one.arrival ~= other.arrival then return one.arrival < other.arrival end
  return one.id < other.id
end

local function parse_turns(lane, turns)
  for at, turn in ipairs(turns) do
    local priority, service, arrival, id = string.match(turn, '(%d+) (%d+) (%d+) (%S+)')
    turns[at] = {
      model = lane.model, priority = tonumber(priority), service = tonumber(service), arrival = arrival, id = id,
    }
  end
  return turns
end

-- Returns the first `count` turns of a lane, or all for 0, as { model, priority, service, arrival, id }.
local function turns_of(lane, count)
  return parse_turns(lane, call('ZRANGE', 'llm:turns:' .. lane.name, 0, count - 1))
end

-- Appends to `turns` the turn that each of a line's entries will have, if every estimate of cost is
-- right. Each client's entries stand together, and `heads` has the turn of its first, by id.
local function add_expected_turns(turns, entries, heads)
  local service = 0
  for _, entry in ipairs(entries) do
    local priority, arrival, id, cost = string.match(entry, '(%d+) %S+ (%d+) (%S+) (%d+)')
    if heads[id] then service, arrival = heads[id].service, heads[id].arrival end
    turns[#turns + 1] = format_turn(priority, service, arrival, id)
    service = service + cost
  end
end

-- Returns about `count` turns. Where few clients wait, their further tickets are among them.
local function line_of(lane, count)
  local heads, turns = turns_of(lane, count), {}
  if #heads == 0 or #heads == count then return heads end
  for _, head in ipairs(heads) do
    local prefix = client_prefix(load(head.id))
    local entries = call('ZRANGEBYLEX', 'llm:line:' .. lane.name, '[' .. prefix, '(' .. prefix .. '~',
      'LIMIT', 0, math.ceil(count / #heads))
    add_expected_turns(turns, entries, { [head.id] = head })
  end
  table.sort(turns)
  return parse_turns(lane, turns)
end
