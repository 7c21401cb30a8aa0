-- For Redis, whose allocator is jemalloc: fills in the missing values, checks all, and drops some.
local size = 1048576
for number = 1, 32 do
    local key, letter = "value" .. number, string.char(64 + number)
    if redis.call("exists", key) == 0 then
        -- SETRANGE takes zeroed memory, which jemalloc does not clear if it has purged it.
        redis.call("setrange", key, size - 1, "\0")
        assert(redis.call("bitcount", key) == 0)
        redis.call("setrange", key, 0, string.rep(letter, size))
    end
    assert(redis.call("get", key) == string.rep(letter, size))
    if number % 4 == tonumber(redis.call("get", "count") or 0) % 4 then
        redis.call("del", key)
    end
end
