-- One atomic step: apply changes, decide takes, read meters. The rules and their names are those of
-- _core/meter.py and bucket.py. redis.py puts VERSION and STORED, the stored names, in front of this text.
--
-- KEYS: the layout, the index of budgets, then for each meter its hash, its expiry set and its
-- budget's index. Any of them may have been evicted or overwritten. A meter that is not whole
-- begins anew.
local INF, EPSILON, TICK, LAST_SECOND = 1e300, 1e-9, 1e-6, 1e15
local PROBE_INTERVAL, REMEMBER, PEAK_WINDOWS, TIMER_SLACK, SHORT_TURN = 1, 900, 3, 0.002, 0.008
local CLAIM_AFTER, LEAST_LIFE, FARTHEST, PAGE_ENTRIES = 0.2, 0.25, 512, 2000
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
    probe_at = 0, heard_at = 0, stated = false, total = 0,
    allowed = INF, window = 0, pace = INF, in_flight = INF, lesson = "" }
end

local function new_bucket(since)
  return { level = 0, since = since or now, rate = 1 }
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
  if learned and (learned[STORED.version_1_share] or 1) < 1 then m.learned.allowed = learned[STORED.version_1_share] * m.limit end
  m.bucket = saved[STORED.meter.bucket] and from_stored(saved[STORED.meter.bucket], STORED.bucket, new_bucket())
  m.claim = claim and from_stored(claim, STORED.claim, { id = "", amount = 0, rank = 0, expires = 0 })
  return m
end

local function pack_meter(m)
  local saved = to_stored(m, STORED.meter)
  saved[STORED.meter.learned] = m.learned and to_stored(m.learned, STORED.learned)
  saved[STORED.meter.bucket] = m.bucket and to_stored(m.bucket, STORED.bucket)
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
  m.hash, m.set, m.index, m.per, m.kind = hash, set, KEYS[3 * i + 2], step.meters[i].per, step.meters[i].kind
  local expired, ids, sign = call("ZCOUNT", set, "-inf", clock), {}, -1
  if 2 * expired >= size then -- it is less work to add up the entries that remain
    m.used, m.pinned, m.open = 0, 0, 0
    ids, sign = call("ZRANGE", set, expired, -1), 1
  elseif expired > 0 then
    ids = call("ZRANGE", set, 0, expired - 1)
  end
  for _, id in ipairs(ids) do count(m, listed(m, id), sign) end
  assert(not m.damaged)
  if m.learned and m.learned.expires <= now then m.learned, m.bucket = nil, nil end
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
  local window = m.per or (m.learned and m.learned.window or 0)
  if window == 0 then return INF end
  local from, size = 0, 4
  while true do
    local page = call("ZRANGE", m.set, from, from + size - 1, "WITHSCORES")
    if #page == 0 then return window end
    for i = 1, #page, 2 do
      local entry, wait = listed(m, page[i]), min(INF, page[i + 1] - now)
      amount, from = amount - entry[AMOUNT] * (1 - entry[PINNED]), from + 1
      if amount <= EPSILON or from == FARTHEST then return entry[PINNED] == 1 and min(wait, window) or wait end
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

---- A bucket ----

local function level_at(b, at)
  return max(min(b.level, 0), b.level - b.rate * max(0, at - b.since))
end

local function empty_at(b)
  return b.since + max(0, b.level) / b.rate
end

local function time_until(b, level)
  return b.level - level > EPSILON and b.since + (b.level - level) / b.rate - now or 0
end

local function add_to_bucket(b, amount, at, rate, delay)
  local level = level_at(b, at)
  local begins = level <= max(EPSILON, b.rate * TICK) and max(empty_at(b), at + delay) or at
  b.level, b.since, b.rate = level + amount, max(b.since, begins), rate
end

local function drain_delay(quota, amount, rate, late)
  if late > SHORT_TURN then return quota.margin end
  if quota.burst / rate < SHORT_TURN then return quota.margin * amount / quota.burst - late end
  return quota.margin - min(late, quota.margin / 2)
end

local function correct_bucket(m, reserved, used)
  local b, amount = m.bucket, used - reserved
  if not b or amount == 0 then return end
  b.level, b.since = max(m.per and 0 or min(0, amount), level_at(b, now) + amount), max(b.since, now)
end

---- The rules ----

local function limit_for(m, quota)
  local limit, announced = min(INF, quota.limit), m.learned and m.learned.announced or 0
  return announced > 0 and (quota.assumed or announced < limit) and announced or limit
end

local function room_to_leave(m, headroom, limit, room)
  if not headroom or headroom == 0 or limit == INF or headroom * limit > room + EPSILON then return 0, 0 end
  local usual = headroom * limit
  return usual, now < m.peak_until and usual < m.peak and m.peak <= room and m.peak or usual
end

local function under_cap(m)
  return m.learned and m.learned.window > 0 and m.pinned or m.used
end

local function denied(cause, limit, wait, least_wait)
  return { cause = cause, limit = limit, wait = wait, least_wait = least_wait }
end

local function check_turn(m, quota, amount, headroom)
  if not m.bucket then return nil end
  local room = quota.burst > 0 and quota.burst - amount or 0
  if headroom and headroom * quota.burst <= room then room = room - headroom * quota.burst end
  local wait = time_until(m.bucket, room)
  if wait <= 0 then return nil end
  return denied(quota.burst > 0 and "count" or "learned", limit_for(m, quota), wait, quota.index == 1 and wait or 0)
end

local function check(m, quota, amount, headroom, claimed)
  local learned, limit = m.learned, limit_for(m, quota)
  local most = quota.burst > 0 and quota.burst or limit
  if amount > most then return denied("never", most, INF, INF) end
  if quota.burst > 0 then
    local turn = claimed > 0 and check_turn(m, quota, amount + claimed, headroom)
    return turn and denied(turn.cause, limit, turn.wait, 0) or nil
  end
  if learned and now < learned.paused_until then
    return denied("server", limit, learned.paused_until - now, learned.paused_until - now)
  end
  local allowed = learned and max(min(limit, learned.allowed), amount) or limit
  local usual, spare = room_to_leave(m, headroom, min(limit, allowed), allowed - amount)
  local over = m.used + amount + spare + claimed - allowed
  if over > EPSILON then
    local firm = m.used - m.open + amount + usual - limit
    local least = m.per and firm > EPSILON and time_to_free(m, firm) or 0
    return denied(allowed < limit and least == 0 and "learned" or "count", limit, time_to_free(m, over), least)
  end
  if not learned then return nil end
  if m.pinned + amount > learned.in_flight + EPSILON then return denied("learned", limit, INF, 0) end
  over = under_cap(m) + amount + spare - learned.cap
  if now < learned.probe_at and over > EPSILON then
    local wait = min(learned.probe_at - now, over <= m.used and learned.window == 0 and time_to_free(m, over) or INF)
    return denied("server", limit, wait, (m.pinned > EPSILON or m.open > EPSILON) and 0 or wait)
  end
end

local function note_grant(m, quota, amount, headroom, at)
  if not headroom and m.per and quota.headroom > 0 and amount > max(1, quota.headroom * m.limit) then
    if at >= m.peak_until or amount > m.peak then m.peak = amount end
    if amount >= 0.9 * m.peak then m.peak_until = at + PEAK_WINDOWS * m.per end
  end
  if quota.burst > 0 then
    m.bucket = m.bucket or new_bucket(0)
    local rate = limit_for(m, quota) / m.per
    add_to_bucket(m.bucket, amount, at, rate, drain_delay(quota, amount, rate, max(0, at - empty_at(m.bucket))))
  elseif m.bucket then
    add_to_bucket(m.bucket, amount, at, m.bucket.rate, amount / m.bucket.rate < SHORT_TURN and -TIMER_SLACK or 0)
  end
  if quota.probe and not m.learned then
    m.learned = new_learned()
    m.learned.expires, m.learned.remaining, m.learned.cap = at + REMEMBER, 0, 0
  end
  if m.learned and m.learned.probe_at <= at then m.learned.probe_at = at + PROBE_INTERVAL end
  return m.learned ~= nil
end

local function set_remaining(m, remaining, stated)
  m.learned.remaining, m.learned.stated = min(INF, remaining), stated
  m.learned.cap = min(INF, remaining + under_cap(m) - m.pinned)
end

local updates, kept = {}, 0

function updates.remaining(m, learned, mark, remaining, reset, limit, unpinned)
  if limit > 0 then learned.announced = limit end
  local is_lowest = remaining < learned.remaining or (remaining > 0 and remaining == learned.remaining)
  if mark >= learned.heard_at or is_lowest then
    set_remaining(m, remaining, true)
    learned.heard_at, learned.probe_at = now, now + reset
  elseif m.per then
    learned.cap = max(learned.cap, min(learned.cap + unpinned, remaining + m.used - m.pinned))
  end
end

function updates.answered(m, learned, mark, success)
  if learned.stated and learned.remaining >= 1 then
    set_remaining(m, learned.remaining - 1, true)
  elseif success and mark >= learned.heard_at then
    set_remaining(m, learned.remaining + 1, false)
  end
end

function updates.pause(m, learned, seconds)
  learned.paused_until = max(learned.paused_until, now + seconds)
  set_remaining(m, 0, false)
  learned.heard_at, learned.probe_at = now, learned.paused_until
end

function updates.resume(m, learned)
  if not learned.stated then set_remaining(m, INF, false) end
end

function updates.counted(m, learned, amount, age)
  if amount > 0 and learned.window > 0 and age < learned.window then
    kept = kept + 1
    put(m, clock .. ":" .. kept, amount, learned.window - age, false, false, "", 0)
  end
end

function updates.spent(m, learned, reserved, used, age)
  learned.total = learned.total + used
  correct_bucket(m, reserved, used)
  updates.counted(m, learned, used, age)
end

function updates.restrict(m, learned, allowed, window, pace, in_flight, lesson)
  learned.allowed, learned.window, learned.lesson = min(INF, allowed), window, lesson
  learned.pace, learned.in_flight = min(INF, pace), min(INF, in_flight)
  if not m.per then set_remaining(m, learned.remaining, learned.stated) end
  m.bucket = learned.pace < INF and (m.bucket or { level = 1, since = now }) or nil
  if m.bucket then m.bucket.rate = learned.pace end
end

local function learn(m, kind, ...)
  if kind == "spent" and m.per then return correct_bucket(m, ...) end
  local learned = m.learned or new_learned()
  m.learned = learned
  updates[kind](m, learned, ...)
  learned.expires = max(now, learned.probe_at, learned.paused_until) + max(REMEMBER, 4 * (m.per or learned.window))
end

local function needed_until(m)
  return max(m.peak_until, m.learned and m.learned.expires or 0, m.bucket and empty_at(m.bucket) or 0)
end

local function state(m, notes)
  local learned = m.learned or new_learned()
  local used = m.bucket and m.kind == "bucket" and level_at(m.bucket, now) or m.used
  return { used = used, pinned = m.pinned, open = m.open, limit = m.limit, now = now, learned = learned,
    paused = max(0, learned.paused_until - now), notes = notes }
end

local function total(m)
  return m and m.pinned + (m.learned and m.learned.total or 0) or 0
end

---- Deciding a take ----

local meters = {}

-- The call that has been blocked longest, in any process, has room kept for it.
local function check_take(m, quota, id, amount, headroom, waited, claimed, claim_for, lead)
  local claim, rank = m.claim, now - waited + (headroom and 1e9 or 0)
  local outranked = claim and now < claim.expires and claim.id ~= id and claim.rank < rank
  local denial = check(m, quota, amount, headroom, outranked and claim.amount or 0)
  local turn = quota.burst > 0 and check_turn(m, quota, amount, headroom)
  if turn and turn.wait > lead then denial = denial or turn end
  local blocked = denial and denial.cause ~= "never" and waited >= CLAIM_AFTER
  if (blocked or claimed) and not outranked then
    m.claim = { id = id, amount = amount, rank = rank, expires = now + claim_for }
  end
  m.limit = limit_for(m, quota)
  return denial
end

local function is_longer(denial, other)
  return denial.least_wait > other.least_wait or (denial.least_wait == other.least_wait and denial.wait > other.wait)
end

-- Gives false if the take was not tried, a denial, or a list: whether it is marked, its delay, and
-- for an HTTP call the fields of `Seen`.
local function decide(quotas, id, amounts, headroom, waited, claims, claim_for, lead)
  local wanted, short, longest, delay = {}, {}, nil, 0
  for position, quota in ipairs(quotas.all) do
    if amounts[quota.index] > 0 then
      if meters[quota.meter].blocked then return false end
      quota.position, wanted[#wanted + 1] = position - 1, quota
    end
  end
  -- A client may send a step again after losing its reply.
  if wanted[1] and call("HEXISTS", meters[wanted[1].meter].hash, id) == 1 then return { true, 0 } end
  for _, quota in ipairs(wanted) do
    local m, amount = meters[quota.meter], amounts[quota.index]
    local denial = check_take(m, quota, id, amount, headroom, waited, claims[quota.position + 1], claim_for, lead)
    local turn = check_turn(m, quota, amount, headroom)
    if turn and turn.wait > lead then denial = denial or turn elseif turn then delay = max(delay, turn.wait) end
    if denial then short[#short + 1] = quota.position end
    if denial and (not longest or is_longer(denial, longest)) then longest, denial.position = denial, quota.position end
  end
  if longest then
    meters[quotas.all[longest.position + 1].meter].blocked = true
    longest.short = short
    return longest
  end
  local granted, server = { false, delay }, meters[quotas.server]
  if server then
    granted = { false, delay, server.pinned, total(server), total(meters[quotas.server_tokens]),
      server.learned ~= nil and server.learned.lesson ~= "" }
  end
  for _, quota in ipairs(wanted) do
    local m, amount = meters[quota.meter], amounts[quota.index]
    if quota.burst == 0 then add(m, id, { amount, quota.pinned, quota.open, "" }, quota.ttl + delay) end
    if m.claim and m.claim.id == id then m.claim = nil end
    if note_grant(m, quota, amount, headroom, now + delay) then granted[1] = true end
  end
  return granted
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
  local ends = math.ceil(max(m.expires, needed_until(m), m.claim and m.claim.expires or 0, now + LEAST_LIFE))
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
