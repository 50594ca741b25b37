"""The steps of the Redis bus that must be atomic, in Lua.

They are sent whole each time, which costs microseconds and needs no script cache. All run on a
Redis that is out of memory, since only acks free any; the one that adds work checks first.
"""

_START = "#!lua flags=allow-oom\n"
# The count of a queue's bytes changes with its entries, and an empty queue starts it afresh.
_APPEND = """
local function append(sizes, queue, batch_id, inbox, body)
    if redis.call('XLEN', queue) == 0 then redis.call('HDEL', sizes, queue) end
    redis.call('HINCRBY', sizes, queue, #body)
    return redis.call('XADD', queue, '*',
        'ticket', batch_id, 'inbox', inbox, 'body', body, 'size', #body)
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

# KEYS: sizes, queue, the queues that share its limit.
# ARGV: most messages, most bytes, share of maxmemory, batch ID, inbox, body.
# Empty queues take a message of any size: nothing that could drain would make room for it.
PUT = f"""{_START}{_APPEND}{_FITS}
local messages, bytes = 0, #ARGV[6]
for i = 3, #KEYS do
    local length = redis.call('XLEN', KEYS[i])
    messages = messages + length
    if length > 0 then bytes = bytes + (redis.call('HGET', KEYS[1], KEYS[i]) or 0) end
end
if messages > 0 then
    if messages >= tonumber(ARGV[1]) or bytes > tonumber(ARGV[2]) then return {FULL} end
    if not fits(#ARGV[6], ARGV[3]) then return {NO_MEMORY} end
end
return append(KEYS[1], KEYS[2], unpack(ARGV, 4))
"""
# KEYS: sizes, queue, inbox, next queue. ARGV: group, entry, minus its size, batch ID, inbox, its
# lifetime, the ack; then the next queue's body, and the most messages (0: all) and bytes it keeps.
ACK = f"""{_START}{_APPEND}
if redis.call('XACK', KEYS[2], ARGV[1], ARGV[2]) == 0 then return 0 end
redis.call('XDEL', KEYS[2], ARGV[2])
redis.call('HINCRBY', KEYS[1], KEYS[2], ARGV[3])
local forwarded = KEYS[4] and append(KEYS[1], KEYS[4], ARGV[4], ARGV[5], ARGV[8]) or ''
if ARGV[5] ~= '' then
    redis.call('RPUSH', KEYS[3], forwarded .. ' ' .. ARGV[7])
    redis.call('EXPIRE', KEYS[3], ARGV[6])
end
while KEYS[4] and ARGV[9] ~= '0' do
    local length = redis.call('XLEN', KEYS[4])
    local large = tonumber(redis.call('HGET', KEYS[1], KEYS[4])) > tonumber(ARGV[10])
    if length == 1 or length <= tonumber(ARGV[9]) and not large then break end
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
# KEYS: setting. ARGV: its value, if it has none.
SET_DEFAULT = f"{_START}return redis.call('SET', KEYS[1], ARGV[1], 'NX', 'GET') or ARGV[1]"
# KEYS: any of the bus's, which on a cluster finds the node.
EVICTS = f"""{_START}
local info = redis.call('INFO', 'memory')
return info:find('\\nmaxmemory:[1-9]') and not info:find('maxmemory_policy:noeviction')
"""
# KEYS: any of the bus's. ARGV: commands with K for that key. Returns the first that is forbidden.
FORBIDDEN = f"""{_START}
for i = 1, #ARGV do
    local words = {{}}
    for word in ARGV[i]:gmatch('%S+') do table.insert(words, word == 'K' and KEYS[1] or word) end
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
