"""The steps of the Redis bus that must be atomic, in Lua.

They are sent whole each time, which costs microseconds and needs no script cache. All run on a
Redis that is out of memory, since only finishing frees any; the two that add work check first.
"""

_START = "#!lua flags=allow-oom\n"
# The count of a queue's bytes changes with its entries, and an empty queue starts it afresh.
_APPEND = """
local function append(sizes, queue, size, ticket, inbox, body, blob)
    if redis.call('XLEN', queue) == 0 then redis.call('HDEL', sizes, queue) end
    redis.call('HINCRBY', sizes, queue, size)
    return redis.call('XADD', queue, '*',
        'ticket', ticket, 'inbox', inbox, 'body', body, 'blob', blob, 'size', size)
end
"""
# Where INFO is forbidden, the bus's own limit is the only one.
_FITS = """
local function fits(size, share)
    local info = redis.pcall('INFO', 'memory')
    if type(info) ~= 'string' then return true end
    local most = tonumber(info:match('\\nmaxmemory:(%d+)') or 0)
    return most == 0 or info:match('used_memory:(%d+)') + size <= most * share
end
"""
_NOW = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
"""
FULL, NO_MEMORY = 0, 1  # what PUT returns in place of an entry

# KEYS: sizes, queue, the queues that share its room.
# ARGV: most batches, most bytes, share of maxmemory, size, ticket, inbox, body, blob.
PUT = f"""{_START}{_APPEND}{_FITS}
local batches, bytes = 0, tonumber(ARGV[4])
for i = 3, #KEYS do
    local length = redis.call('XLEN', KEYS[i])
    batches = batches + length
    if length > 0 then bytes = bytes + (redis.call('HGET', KEYS[1], KEYS[i]) or 0) end
end
if batches >= tonumber(ARGV[1]) or batches > 0 and bytes > tonumber(ARGV[2]) then return {FULL} end
if not fits(#ARGV[7], ARGV[3]) then return {NO_MEMORY} end
return append(KEYS[1], KEYS[2], unpack(ARGV, 4))
"""
# KEYS: blob. ARGV: body, lifetime, share of maxmemory or 0 for no limit.
STORE = f"""{_START}{_FITS}
if ARGV[3] ~= '0' and not fits(#ARGV[1], ARGV[3]) then return false end
return redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2])
"""
# KEYS: sizes, queue, inbox, next queue. ARGV: group, entry, minus its size, reply, its lifetime;
# then for the next queue, the most batches (0 for no limit) and bytes to keep, and the new entry.
FINISH = f"""{_START}{_APPEND}
if redis.call('XACK', KEYS[2], ARGV[1], ARGV[2]) == 0 then return 0 end
redis.call('XDEL', KEYS[2], ARGV[2])
redis.call('HINCRBY', KEYS[1], KEYS[2], ARGV[3])
if ARGV[4] ~= '' then
    redis.call('RPUSH', KEYS[3], ARGV[4])
    redis.call('EXPIRE', KEYS[3], ARGV[5])
end
if not KEYS[4] then return 1 end
append(KEYS[1], KEYS[4], unpack(ARGV, 8))
while ARGV[6] ~= '0' do
    local length = redis.call('XLEN', KEYS[4])
    local large = tonumber(redis.call('HGET', KEYS[1], KEYS[4])) > tonumber(ARGV[7])
    if length == 1 or length <= tonumber(ARGV[6]) and not large then break end
    local entry, fields = unpack(redis.call('XRANGE', KEYS[4], '-', '+', 'COUNT', 1)[1])
    redis.call('XDEL', KEYS[4], entry)
    redis.call('HINCRBY', KEYS[1], KEYS[4], 0 - fields[#fields])
end
return 1
"""
# KEYS: queue. ARGV: entry. In a script, so that the body does not cross the network.
HOLDS = f"{_START}return #redis.call('XRANGE', KEYS[1], ARGV[1], ARGV[1])"
# KEYS: queues.
DEPTHS = f"""{_START}
local depths = {{}}
for i, queue in ipairs(KEYS) do depths[i] = redis.call('XLEN', queue) end
return depths
"""
# KEYS: queues. ARGV: group.
MAKE_GROUPS = f"""{_START}
for _, queue in ipairs(KEYS) do
    local made = redis.pcall('XGROUP', 'CREATE', queue, ARGV[1], 0, 'MKSTREAM')
    if made.err and not made.err:find('BUSYGROUP') then return made end
end
"""
# KEYS: members. ARGV: name, status, lease. Leases go by Redis's clock, the only one all share.
ANNOUNCE = f"""{_START}{_NOW}
redis.call('HSET', KEYS[1], ARGV[1], struct.pack('d', now + ARGV[3]) .. ARGV[2])
"""
# KEYS: members.
MEMBERS = f"""{_START}{_NOW}
local fields, statuses = redis.call('HGETALL', KEYS[1]), {{}}
for i = 2, #fields, 2 do
    local lapses, start = struct.unpack('d', fields[i])
    if lapses > now then
        table.insert(statuses, fields[i]:sub(start))
    else
        redis.call('HDEL', KEYS[1], fields[i - 1])
    end
end
return statuses
"""
# KEYS: post. ARGV: holder, lease.
CLAIM = f"""{_START}
if (redis.call('GET', KEYS[1]) or ARGV[1]) ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
# ARGV: key, commands with K for the key. Returns the first that this user may not run.
FORBIDDEN = f"""{_START}
for i = 2, #ARGV do
    local words = {{}}
    for word in ARGV[i]:gmatch('%S+') do table.insert(words, word == 'K' and ARGV[1] or word) end
    if not redis.acl_check_cmd(unpack(words)) then return words[1] end
end
"""
# Every command that the bus needs. A script that is refused one half-way would lose a batch.
COMMANDS = (
    *("GET K", "SET K 0", "DEL K", "EXPIRE K 1", "TIME"),
    *("RPUSH K 0", "LPOP K", "BLMPOP 1 1 K LEFT"),
    *("HGET K f", "HGETALL K", "HSET K f 0", "HINCRBY K f 1", "HDEL K f"),
    *("XADD K * f 0", "XLEN K", "XRANGE K - +", "XDEL K 1", "XGROUP CREATE K g 0"),
    *("XREADGROUP GROUP g c STREAMS K >", "XPENDING K g", "XCLAIM K g c 0 1", "XACK K g 1"),
)
