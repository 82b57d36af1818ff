-- One atomic step: apply changes, decide takes, read meters. The rules are those of meter.py.
-- KEYS: the layout, the index of budgets, then for each meter its hash, its expiry set and its
-- budget's index. A hash holds the meter's sums and advice under "", and one field for each entry.
-- Any key may have been evicted or overwritten. A meter that is not whole begins anew.
local LAYOUT, INF, EPSILON, LAST_SECOND = 2, 1e300, 1e-9, 1e15
local PATIENCE, REMEMBER, PEAK_WINDOWS, REGROWTH = 1, 900, 3, 0.03
local CLAIM_AFTER, CLAIM_FOR, FARTHEST, PAGE_ENTRIES = 0.2, 0.25, 512, 2000
local call, min, max, pack, unpacked = redis.call, math.min, math.max, cmsgpack.pack, cmsgpack.unpack
local step = cjson.decode(ARGV[1])
local time = call("TIME")
local clock = string.format("%d.%06d", time[1], time[2])
local now = tonumber(clock)

local layout = redis.pcall("HMGET", KEYS[1], "version", "born")
local version, born = tonumber(layout[1]), tonumber(layout[2]) and layout[2]
if version and version ~= 1 and version ~= LAYOUT then return cjson.encode({ layout = layout[1] }) end

local function new_meter()
  return { used = 0, pinned = 0, open = 0, peak = 0, peak_until = 0, limit = INF, expires = now }
end

local function new_advice()
  return { ends = 0, announced = 0, paused_until = 0, floor = INF, cap = INF,
    look_at = 0, heard = 0, told = false, share = 1, shrunk_at = 0 }
end

local METER, ADVICE = new_meter(), new_advice()
local ENTRY, CLAIM = { 0, 0, 0, "" }, { id = "", amount = 0, rank = 0, ends = 0 }

-- Whether a stored value has every field of the model, with the same type.
local function like(value, model)
  if type(value) ~= "table" then return false end
  for field, example in pairs(model) do
    local found = value[field]
    if type(found) ~= type(example) or (type(found) == "number" and found * 0 ~= 0) then return false end
  end
  return true
end

-- Gives nothing for a missing entry. An unreadable one marks its meter as damaged.
local function find(m, id)
  local saved = call("HGET", m.hash, id)
  if not saved then return nil end
  local ok, entry = pcall(unpacked, saved)
  if ok and like(entry, ENTRY) then return entry end
  m.damaged = true
end

-- Gives the entry of an id in the expiry set, which a whole meter always has.
local function listed(m, id)
  local entry = find(m, id)
  if not entry then m.damaged = true end
  return entry or ENTRY
end

local function count(m, entry, sign) -- an entry is amount, pinned, open, note
  local amount = sign * entry[1]
  m.used, m.pinned, m.open = m.used + amount, m.pinned + amount * entry[2], m.open + amount * entry[3]
  if m.used < EPSILON then m.used, m.pinned, m.open = 0, 0, 0 end
end

-- Gives a meter as it is now, how many entries have expired, and how many were read.
-- It writes nothing, and raises if the meter is not whole.
local function load(hash, set)
  local saved, size = call("HGET", hash, ""), call("ZCARD", set)
  assert(call("HLEN", hash) == (saved and size + 1 or 0) and (saved or size == 0))
  local m = new_meter()
  if saved then m = unpacked(saved) end
  assert(like(m, METER) and (not m.advice or like(m.advice, ADVICE)) and (not m.claim or like(m.claim, CLAIM)))
  m.hash, m.set = hash, set
  local expired, ids, sign = call("ZCOUNT", set, "-inf", clock), {}, -1
  if 2 * expired >= size then -- it is less work to add up the entries that remain
    m.used, m.pinned, m.open = 0, 0, 0
    ids, sign = call("ZRANGE", set, expired, -1), 1
  elseif expired > 0 then
    ids = call("ZRANGE", set, 0, expired - 1)
  end
  for _, id in ipairs(ids) do count(m, listed(m, id), sign) end
  assert(not m.damaged)
  if m.advice and m.advice.ends <= now then m.advice = nil end
  return m, expired, #ids
end

local meters = {}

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
    for field = 1, 3 do entry[field] = min(entry[field], old[field]) end
  end
  if ttl == 0 then
    call("HDEL", m.hash, id)
    call("ZREM", m.set, id)
  elseif old or ttl then
    add(m, id, entry, ttl)
  end
end

local function advice_of(m)
  m.advice = m.advice or new_advice()
  return m.advice
end

local function share_of(m)
  local a = m.advice
  if not a or a.share == 1 then return 1 end
  return min(1, a.share + REGROWTH * ((now - a.shrunk_at) / m.per) ^ 3)
end

local function advise(m, kind, x, y, reset, limit)
  local a = advice_of(m)
  if kind == "Hear" then
    if limit > 0 then a.announced = limit end
    if x >= a.heard or y < a.floor then a.floor, a.heard, a.told, a.look_at = y, now, true, now + reset end
  elseif kind == "Nudge" then
    if a.told and a.floor >= 1 then
      a.floor = a.floor - 1
    elseif y > 0 and x >= a.heard then
      a.floor, a.told = min(INF, a.floor + (a.heard > 0 and min(y, 1) or y)), false
    end
  elseif kind == "Pause" then
    a.paused_until = max(a.paused_until, now + x)
    a.look_at, a.floor, a.heard, a.told = a.paused_until, 0, now, false
  else
    a.share, a.shrunk_at = min(x, share_of(m)), now
  end
  if kind ~= "Shrink" then a.cap = a.floor + m.used - m.pinned end
  a.ends = max(now, a.look_at) + max(REMEMBER, 4 * m.per)
end

local function time_to_free(m, amount)
  if m.per == 0 then return INF end
  local from, size = 0, 4
  while true do
    local page = call("ZRANGE", m.set, from, from + size - 1, "WITHSCORES")
    if #page == 0 then return m.per end
    for i = 1, #page, 2 do
      local entry, wait = listed(m, page[i]), min(INF, page[i + 1] - now)
      amount, from = amount - entry[1] * (1 - entry[2]), from + 1
      if amount <= EPSILON or from == FARTHEST then return entry[2] == 1 and min(wait, m.per) or wait end
    end
    size = 64
  end
end

-- Gives cause, wait and sure, or nothing if the amount fits.
local function refusal(m, need, amount, headroom, claimed)
  if need.probe and not m.advice then
    local fresh = advice_of(m)
    fresh.ends, fresh.floor, fresh.cap = now + REMEMBER, 0, 0
  end
  local a, limit, share = m.advice, min(INF, need.limit), share_of(m)
  if a and a.announced > 0 and (need.assumed or a.announced < limit) then limit = a.announced end
  m.limit = limit
  if amount > limit then return "never", INF, INF end
  if a and now < a.paused_until then return "server", a.paused_until - now, a.paused_until - now end
  local allowed, fixed, spare = max(limit * share, amount), 0, 0
  if headroom > 0 and limit < INF then
    fixed = headroom * limit
    spare = now < m.peak_until and m.peak <= allowed - amount and max(fixed, m.peak) or fixed
    if amount + spare > allowed + EPSILON then fixed, spare = 0, 0 end
  end
  local over = m.used + amount + spare + claimed - allowed
  if over > EPSILON then
    local firm = m.used - m.open + amount + fixed - limit
    local sure = m.per > 0 and firm > EPSILON and time_to_free(m, firm) or 0
    return share < 1 and sure == 0 and "server" or "count", time_to_free(m, over), sure
  end
  over = a and now < a.look_at and m.used + amount + spare - a.cap or 0
  if over > EPSILON then
    local wait = min(a.look_at - now, over <= m.used and time_to_free(m, over) or INF)
    return "server", wait, (m.pinned > EPSILON or m.open > EPSILON) and 0 or wait
  end
end

local function decide(id, route, amounts, headroom, waited, insists)
  local background, worst = headroom ~= cjson.null, nil
  local rank = now - waited + (background and 1e9 or 0)
  for _, need in ipairs(route) do
    if amounts[need.unit] > 0 and step.meters[need.meter].blocked then return false end
  end
  for _, need in ipairs(route) do -- a client may send a step again after losing its reply
    if amounts[need.unit] > 0 then
      if call("HEXISTS", meters[need.meter].hash, id) == 1 then return 1 end
      break
    end
  end
  for index, need in ipairs(route) do
    local m, amount = meters[need.meter], amounts[need.unit]
    if amount > 0 then
      local claim = m.claim
      local outranked = claim and now < claim.ends and claim.id ~= id and claim.rank < rank
      local cause, wait, sure = refusal(m, need, amount, background and headroom or 0, outranked and claim.amount or 0)
      local blocked = cause and cause ~= "never" and waited >= CLAIM_AFTER
      if (blocked or (insists and m.per > 0)) and not outranked then
        m.claim = { id = id, amount = amount, rank = rank, ends = now + CLAIM_FOR }
      end
      if cause and (not worst or sure > worst[5] or (sure == worst[5] and wait > worst[4])) then
        worst = { index - 1, cause, m.limit, wait, sure }
      end
    end
  end
  if worst then
    step.meters[route[worst[1] + 1].meter].blocked = true
    return worst
  end
  local advised = 0
  for _, need in ipairs(route) do
    local m, amount = meters[need.meter], amounts[need.unit]
    if amount > 0 then
      add(m, id, { amount, need.pinned, need.open, "" }, need.ttl)
      if m.claim and m.claim.id == id then m.claim = nil end
      if not background and m.per > 0 and need.headroom > 0 and amount > max(1, need.headroom * m.limit) then
        if now >= m.peak_until or amount > m.peak then m.peak = amount end
        if amount >= 0.9 * m.peak then m.peak_until = now + PEAK_WINDOWS * m.per end
      end
      if m.advice then advised = 1 end
      if m.advice and m.advice.look_at <= now then m.advice.look_at = now + PATIENCE end
    end
  end
  return advised
end

local function notes_of(m)
  local notes = {}
  for _, id in ipairs(m.per == 0 and call("ZRANGE", m.set, 0, -1) or {}) do
    local entry = listed(m, id)
    if entry[4] ~= "" then notes[id] = { entry[1], entry[4] } end
  end
  return notes
end

local function state(m, notes)
  local a = m.advice
  return { m.used, m.open, m.limit, a and a.announced or 0, share_of(m), a and a.cap or INF,
    a and max(0, a.paused_until - now) or 0, notes }
end

local verdicts, states, births = {}, {}, {}

-- A page for status() writes nothing, and ends early once it has read many entries.
if step.page then
  local work = 0
  for i, about in ipairs(step.meters) do
    local whole, m, _, read = pcall(load, KEYS[3 * i], KEYS[3 * i + 1])
    states[i] = false
    if whole and call("EXISTS", m.hash) == 1 then
      m.per, work = about[2], work + read
      states[i] = state(m, {})
    end
    if work >= PAGE_ENTRIES then break end
  end
  return cjson.encode({ states = states })
end

-- A new birth time for the store tells every process that something was lost.
local function discard(hash, set)
  call("DEL", hash, set)
  born = nil
end

for i, about in ipairs(step.meters) do
  local hash, set = KEYS[3 * i], KEYS[3 * i + 1]
  local whole, m, expired = pcall(load, hash, set)
  if not whole then
    discard(hash, set)
    m, expired = load(hash, set)
  end
  for _, id in ipairs(expired > 0 and call("ZRANGE", set, 0, expired - 1) or {}) do call("HDEL", hash, id) end
  call("ZREMRANGEBYSCORE", set, "-inf", clock)
  m.per, m.born = about[2], type(m.born) == "string" and tonumber(m.born) and m.born or clock
  meters[i], births[i] = m, m.born
end

for _, change in ipairs(step.changes) do
  if change[2] == "Put" then put(meters[change[1]], unpack(change, 3))
  else advise(meters[change[1]], unpack(change, 2)) end
end
for i, take in ipairs(step.takes) do verdicts[i] = decide(take[1], step.routes[take[2]], unpack(take, 3)) end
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
  local hash, set, about = m.hash, m.set, step.meters[i]
  local ends = math.ceil(max(m.expires, m.peak_until, m.advice and m.advice.ends or 0, now + CLAIM_FOR))
  ends = min(ends, LAST_SECOND)
  if m.damaged then
    discard(hash, set)
  else
    m.hash, m.set, m.per = nil, nil, nil
    call("HSET", hash, "", pack(m))
    call("EXPIREAT", hash, ends)
    call("EXPIREAT", set, ends)
    enlist(KEYS[3 * i + 2], about[1], ends)
    budgets[about[3]] = KEYS[3 * i + 2]
  end
end
for budget, index in pairs(budgets) do
  enlist(KEYS[2], budget, min(LAST_SECOND, call("ZRANGE", index, -1, -1, "WITHSCORES")[2]))
end
for index, ends in pairs(needed) do
  call("ZREMRANGEBYSCORE", index, "-inf", clock)
  keep(index, ends)
end

-- Version 1 differs only in its index, which is still read until it expires.
if layout.err then call("DEL", KEYS[1]) end
if version ~= LAYOUT or not born then
  born = born or clock
  call("HSET", KEYS[1], "version", LAYOUT, "born", born)
end
keep(KEYS[1], needed[KEYS[2]] or now + 1)
return cjson.encode({ now = clock, born = born, births = births, verdicts = verdicts, states = states })
