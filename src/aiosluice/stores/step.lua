-- One atomic step: apply changes, decide takes, read meters. The rules and their names are those of
-- _core/meter.py. redis.py puts VERSION and STORED, the stored names, in front of this text.
--
-- KEYS: the layout, the index of budgets, then for each meter its hash, its expiry set and its
-- budget's index. Any of them may have been evicted or overwritten. A meter that is not whole
-- begins anew.
local INF, EPSILON, LAST_SECOND = 1e300, 1e-9, 1e15
local PROBE_INTERVAL, REMEMBER, PEAK_WINDOWS, REGROWTH = 1, 900, 3, 0.03
local CLAIM_AFTER, CLAIM_FOR, FARTHEST, PAGE_ENTRIES = 0.2, 0.25, 512, 2000
local call, min, max, pack, unpacked = redis.call, math.min, math.max, cmsgpack.pack, cmsgpack.unpack
local step = cjson.decode(ARGV[1])
local time = call("TIME")
local clock = string.format("%d.%06d", time[1], time[2])
local now = tonumber(clock)

local layout = redis.pcall("HMGET", KEYS[1], STORED.layout.version, STORED.layout.born)
local version, born = tonumber(layout[1]), tonumber(layout[2]) and layout[2]
if version and version ~= 1 and version ~= VERSION then return cjson.encode({ layout = layout[1] }) end

---- Loading and saving a meter ----

local function new_meter()
  return { used = 0, pinned = 0, open = 0, peak = 0, peak_until = 0, limit = INF, expires = now, born = clock }
end

local function new_learned()
  return { expires = 0, announced = 0, paused_until = 0, remaining = INF, cap = INF,
    probe_at = 0, heard_at = 0, stated = false, share = 1, shrunk_at = 0 }
end

local function is_like(value, example)
  return type(value) == type(example) and (type(value) ~= "number" or value * 0 == 0)
end

-- Fills in `record` from what was saved. It raises if a field is of the wrong type.
local function from_stored(saved, names, record)
  assert(type(saved) == "table" and next(saved) and not saved[1])
  for field, default in pairs(record) do
    local value = saved[names[field]]
    assert(value == nil or is_like(value, default))
    if value ~= nil then record[field] = value end
  end
  return record
end

local function to_stored(record, names)
  local saved = {}
  for field, name in pairs(names) do saved[name] = record[field] end
  return saved
end

local function unpack_meter(text)
  local saved = unpacked(text)
  local m = from_stored(saved, STORED.meter, new_meter())
  local learned, claim = saved[STORED.meter.learned], saved[STORED.meter.claim]
  m.learned = learned and from_stored(learned, STORED.learned, new_learned())
  m.claim = claim and from_stored(claim, STORED.claim, { id = "", amount = 0, rank = 0, expires = 0 })
  return m
end

local function pack_meter(m)
  local saved = to_stored(m, STORED.meter)
  saved[STORED.meter.learned] = m.learned and to_stored(m.learned, STORED.learned)
  saved[STORED.meter.claim] = m.claim and to_stored(m.claim, STORED.claim)
  return pack(saved)
end

---- Entries ----

local AMOUNT, PINNED, OPEN, NOTE = 1, 2, 3, 4
local EMPTY = { 0, 0, 0, "" }

-- Gives nothing for a missing entry. An unreadable one marks its meter as damaged.
local function find(m, id)
  local saved = call("HGET", m.hash, id)
  if not saved then return nil end
  local ok, entry = pcall(unpacked, saved)
  ok = ok and type(entry) == "table"
  for field = AMOUNT, NOTE do ok = ok and is_like(entry[field], EMPTY[field]) end
  if ok then return entry end
  m.damaged = true
end

-- Gives the entry of an id in the expiry set, which a whole meter always has.
local function listed(m, id)
  local entry = find(m, id)
  if not entry then m.damaged = true end
  return entry or EMPTY
end

local function count(m, entry, sign)
  local amount = sign * entry[AMOUNT]
  m.used, m.pinned, m.open = m.used + amount, m.pinned + amount * entry[PINNED], m.open + amount * entry[OPEN]
  if m.used < EPSILON then m.used, m.pinned, m.open = 0, 0, 0 end
end

-- Gives a meter as it is now, how many entries have expired, and how many were read.
-- It writes nothing, and raises if the meter is not whole.
local function load(i)
  local hash, set = KEYS[3 * i], KEYS[3 * i + 1]
  local saved, size = call("HGET", hash, STORED.state), call("ZCARD", set)
  assert(call("HLEN", hash) == (saved and size + 1 or 0) and (saved or size == 0))
  local m = saved and unpack_meter(saved) or new_meter()
  m.hash, m.set, m.index, m.per = hash, set, KEYS[3 * i + 2], step.meters[i].per
  local expired, ids, sign = call("ZCOUNT", set, "-inf", clock), {}, -1
  if 2 * expired >= size then -- it is less work to add up the entries that remain
    m.used, m.pinned, m.open = 0, 0, 0
    ids, sign = call("ZRANGE", set, expired, -1), 1
  elseif expired > 0 then
    ids = call("ZRANGE", set, 0, expired - 1)
  end
  for _, id in ipairs(ids) do count(m, listed(m, id), sign) end
  assert(not m.damaged)
  if m.learned and m.learned.expires <= now then m.learned = nil end
  return m, expired, #ids
end

local function add(m, id, entry, ttl)
  count(m, entry, 1)
  call("HSET", m.hash, id, pack(entry))
  if ttl then
    call("ZADD", m.set, now + ttl, id)
    m.expires = max(m.expires, now + ttl)
  end
end

local function put(m, id, amount, ttl, pinned, open, note, since)
  if ttl == cjson.null then ttl = nil end
  if ttl and since > 0 then ttl = max(0, ttl - max(0, now - since)) end
  local entry, old = { amount, pinned and 1 or 0, open and 1 or 0, note }, find(m, id)
  if old then
    count(m, old, -1)
    for field = AMOUNT, OPEN do entry[field] = min(entry[field], old[field]) end
  end
  if ttl == 0 then
    call("HDEL", m.hash, id)
    call("ZREM", m.set, id)
  elseif old or ttl then
    add(m, id, entry, ttl)
  end
end

local function time_to_free(m, amount)
  if not m.per then return INF end
  local from, size = 0, 4
  while true do
    local page = call("ZRANGE", m.set, from, from + size - 1, "WITHSCORES")
    if #page == 0 then return m.per end
    for i = 1, #page, 2 do
      local entry, wait = listed(m, page[i]), min(INF, page[i + 1] - now)
      amount, from = amount - entry[AMOUNT] * (1 - entry[PINNED]), from + 1
      if amount <= EPSILON or from == FARTHEST then return entry[PINNED] == 1 and min(wait, m.per) or wait end
    end
    size = 64
  end
end

local function notes_of(m)
  local notes = {}
  for _, id in ipairs(not m.per and call("ZRANGE", m.set, 0, -1) or {}) do
    local entry = listed(m, id)
    if entry[NOTE] ~= "" then notes[id] = { entry[AMOUNT], entry[NOTE] } end
  end
  return notes
end

---- The rules ----

local function limit_for(m, quota)
  local limit, announced = min(INF, quota.limit), m.learned and m.learned.announced or 0
  return announced > 0 and (quota.assumed or announced < limit) and announced or limit
end

local function share(m)
  local learned = m.learned
  if not learned or learned.share == 1 or not m.per then return 1 end
  return min(1, learned.share + REGROWTH * ((now - learned.shrunk_at) / m.per) ^ 3)
end

local function room_to_leave(m, headroom, limit, room)
  if not headroom or headroom == 0 or limit == INF or headroom * limit > room + EPSILON then return 0, 0 end
  local usual = headroom * limit
  return usual, now < m.peak_until and usual < m.peak and m.peak <= room and m.peak or usual
end

-- Gives the cause, the wait and the least wait, or nothing if the amount fits.
local function check(m, quota, amount, headroom, claimed)
  local learned, limit, part = m.learned, limit_for(m, quota), share(m)
  if amount > limit then return "never", INF, INF end
  if learned and now < learned.paused_until then
    return "server", learned.paused_until - now, learned.paused_until - now
  end
  local allowed = max(limit * part, amount)
  local usual, spare = room_to_leave(m, headroom, limit, allowed - amount)
  local over = m.used + amount + spare + claimed - allowed
  if over > EPSILON then
    local firm = m.used - m.open + amount + usual - limit
    local least = m.per and firm > EPSILON and time_to_free(m, firm) or 0
    return part < 1 and least == 0 and "server" or "count", time_to_free(m, over), least
  end
  over = learned and now < learned.probe_at and m.used + amount + spare - learned.cap or 0
  if over > EPSILON then
    local wait = min(learned.probe_at - now, over <= m.used and time_to_free(m, over) or INF)
    return "server", wait, (m.pinned > EPSILON or m.open > EPSILON) and 0 or wait
  end
end

local function note_grant(m, quota, amount, headroom)
  if not headroom and m.per and quota.headroom > 0 and amount > max(1, quota.headroom * m.limit) then
    if now >= m.peak_until or amount > m.peak then m.peak = amount end
    if amount >= 0.9 * m.peak then m.peak_until = now + PEAK_WINDOWS * m.per end
  end
  if quota.probe and not m.learned then
    m.learned = new_learned()
    m.learned.expires, m.learned.remaining, m.learned.cap = now + REMEMBER, 0, 0
  end
  if m.learned and m.learned.probe_at <= now then m.learned.probe_at = now + PROBE_INTERVAL end
  return m.learned ~= nil
end

local updates = {}

function updates.remaining(m, learned, mark, remaining, reset, limit)
  if limit > 0 then learned.announced = limit end
  if mark >= learned.heard_at or remaining < learned.remaining then
    learned.remaining, learned.heard_at, learned.stated = remaining, now, true
    learned.probe_at = now + reset
  end
end

function updates.answered(m, learned, mark, more)
  if learned.stated and learned.remaining >= 1 then
    learned.remaining = learned.remaining - 1
  elseif more > 0 and mark >= learned.heard_at then
    learned.remaining = min(INF, learned.remaining + (learned.heard_at > 0 and min(more, 1) or more))
    learned.stated = false
  end
end

function updates.pause(m, learned, seconds)
  learned.paused_until = max(learned.paused_until, now + seconds)
  learned.probe_at, learned.remaining, learned.heard_at, learned.stated = learned.paused_until, 0, now, false
end

function updates.shrink(m, learned, part)
  learned.share, learned.shrunk_at = min(part, share(m)), now
end

local function learn(m, kind, ...)
  local learned = m.learned or new_learned()
  m.learned = learned
  updates[kind](m, learned, ...)
  if kind ~= "shrink" then learned.cap = learned.remaining + m.used - m.pinned end
  learned.expires = max(now, learned.probe_at) + max(REMEMBER, 4 * (m.per or 0))
end

local function state(m, notes)
  local learned = m.learned or new_learned()
  return { used = m.used, open = m.open, limit = m.limit, announced = learned.announced, share = share(m),
    cap = learned.cap, paused = max(0, learned.paused_until - now), notes = notes }
end

---- Deciding a take ----

local meters = {}

-- The call that has been blocked longest, in any process, has room kept for it.
local function check_take(m, quota, id, amount, headroom, waited, starving)
  local claim, rank = m.claim, now - waited + (headroom and 1e9 or 0)
  local outranked = claim and now < claim.expires and claim.id ~= id and claim.rank < rank
  local cause, wait, least_wait = check(m, quota, amount, headroom, outranked and claim.amount or 0)
  local blocked = cause and cause ~= "never" and waited >= CLAIM_AFTER
  if (blocked or (starving and m.per)) and not outranked then
    m.claim = { id = id, amount = amount, rank = rank, expires = now + CLAIM_FOR }
  end
  m.limit = limit_for(m, quota)
  return cause and { cause = cause, limit = m.limit, wait = wait, least_wait = least_wait }
end

local function is_longer(denied, other)
  return denied.least_wait > other.least_wait or (denied.least_wait == other.least_wait and denied.wait > other.wait)
end

local function decide(quotas, id, amounts, headroom, waited, starving)
  local wanted, longest = {}, nil
  for position, quota in ipairs(quotas) do
    if amounts[quota.unit] > 0 then
      if meters[quota.meter].blocked then return "not tried" end
      quota.position, wanted[#wanted + 1] = position - 1, quota
    end
  end
  -- A client may send a step again after losing its reply.
  if wanted[1] and call("HEXISTS", meters[wanted[1].meter].hash, id) == 1 then return "marked" end
  for _, quota in ipairs(wanted) do
    local denied = check_take(meters[quota.meter], quota, id, amounts[quota.unit], headroom, waited, starving)
    if denied and (not longest or is_longer(denied, longest)) then longest, denied.position = denied, quota.position end
  end
  if longest then
    meters[quotas[longest.position + 1].meter].blocked = true
    return longest
  end
  local decision = "granted"
  for _, quota in ipairs(wanted) do
    local m, amount = meters[quota.meter], amounts[quota.unit]
    add(m, id, { amount, quota.pinned, quota.open, "" }, quota.ttl)
    if m.claim and m.claim.id == id then m.claim = nil end
    if note_grant(m, quota, amount, headroom) then decision = "marked" end
  end
  return decision
end

---- The step ----

local decisions, states, births = {}, {}, {}

-- A page for status() writes nothing, and ends early once it has read many entries.
if step.page then
  local work = 0
  for i = 1, #step.meters do
    local whole, m, _, read = pcall(load, i)
    states[i] = false
    if whole and call("EXISTS", m.hash) == 1 then states[i], work = state(m, {}), work + read end
    if work >= PAGE_ENTRIES then break end
  end
  return cjson.encode({ states = states })
end

-- A new birth time for the store tells every process that something was lost.
local function discard(i)
  call("DEL", KEYS[3 * i], KEYS[3 * i + 1])
  born = nil
end

for i = 1, #step.meters do
  local whole, m, expired = pcall(load, i)
  if not whole then
    discard(i)
    m, expired = load(i)
  end
  for _, id in ipairs(expired > 0 and call("ZRANGE", m.set, 0, expired - 1) or {}) do call("HDEL", m.hash, id) end
  call("ZREMRANGEBYSCORE", m.set, "-inf", clock)
  meters[i], births[i] = m, tonumber(m.born) and m.born or clock
end

for _, change in ipairs(step.changes) do
  local kind, m = change[1], meters[change[2]]
  if kind == "put" then put(m, unpack(change, 3)) else learn(m, kind, unpack(change, 3)) end
end
for i, take in ipairs(step.takes) do decisions[i] = decide(step.quotas[take[1]], unpack(take, 2)) end
for i, meter in ipairs(step.reads) do states[i] = state(meters[meter], notes_of(meters[meter])) end

local needed = {} -- until when each index must last
local function enlist(index, member, ends)
  if not needed[index] and call("TYPE", index).ok ~= "zset" then call("DEL", index) end
  needed[index] = max(needed[index] or 0, ends)
  call("ZADD", index, ends, member)
end

local function keep(key, ends)
  if call("TTL", key) < ends - now then call("EXPIREAT", key, math.ceil(ends) + 60) end
end

local budgets = {}
for i, m in ipairs(meters) do
  local ends = math.ceil(max(m.expires, m.peak_until, m.learned and m.learned.expires or 0, now + CLAIM_FOR))
  ends = min(ends, LAST_SECOND)
  if m.damaged then
    discard(i)
  else
    m.born = births[i]
    call("HSET", m.hash, STORED.state, pack_meter(m))
    call("EXPIREAT", m.hash, ends)
    call("EXPIREAT", m.set, ends)
    enlist(m.index, step.meters[i].name, ends)
    budgets[step.meters[i].budget] = m.index
  end
end
for budget, index in pairs(budgets) do
  enlist(KEYS[2], budget, min(LAST_SECOND, call("ZRANGE", index, -1, -1, "WITHSCORES")[2]))
end
for index, ends in pairs(needed) do
  call("ZREMRANGEBYSCORE", index, "-inf", clock)
  keep(index, ends)
end

-- Version 1's index of all meters is still read until it expires.
if layout.err then call("DEL", KEYS[1]) end
if version ~= VERSION or not born then
  born = born or clock
  call("HSET", KEYS[1], STORED.layout.version, VERSION, STORED.layout.born, born)
end
keep(KEYS[1], needed[KEYS[2]] or now + 1)
return cjson.encode({ now = clock, born = born, births = births, decisions = decisions, states = states })
