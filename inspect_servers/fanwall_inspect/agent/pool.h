/* A fixed number of equal blocks, reserved at startup. */
#ifndef FANWALL_POOL_H
#define FANWALL_POOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { CACHE_LINE = 64 };

/* A packet waits long enough to leave the cache, so ask for it a little before it is needed. */
static inline void memory_prefetch(const void *memory, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        __builtin_prefetch((const uint8_t *)memory + at);
}

struct pool {
    uint8_t *memory;
    size_t block_bytes;
    uint32_t capacity;
    uint32_t used;
    uint32_t touched; /* blocks that have ever been taken */
    void *spare;      /* a stack of freed blocks; the latest is likeliest to be in the cache */
};

/* Zeroed memory. Unless `resident`, its pages cost nothing until they are used. NULL on failure. */
void *memory_reserve(size_t bytes, bool resident);
void memory_release(void *memory, size_t bytes);
void memory_clear(void *memory, size_t bytes);

bool pool_open(struct pool *pool, uint32_t capacity, size_t block_bytes, bool resident);
void pool_close(struct pool *pool);

static inline uint32_t pool_spare(const struct pool *pool)
{
    return pool->capacity - pool->used;
}

/* NULL when every block is in use. */
void *pool_take(struct pool *pool);
void pool_give(struct pool *pool, void *block);
void pool_give_all(struct pool *pool);

#endif
