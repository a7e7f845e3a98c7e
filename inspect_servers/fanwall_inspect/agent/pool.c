#include "pool.h"

#include <string.h>
#include <sys/mman.h>

/* Lets AddressSanitizer see the use of a block that was given back. */
#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
#endif

void *memory_reserve(size_t bytes, bool resident)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (resident ? 0 : MAP_NORESERVE);
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (memory == MAP_FAILED)
        return NULL;
    if (resident) {
        (void)madvise(memory, bytes, MADV_HUGEPAGE); /* or each packet would miss the TLB */
        memset(memory, 0, bytes);
    }
    return memory;
}

void memory_release(void *memory, size_t bytes)
{
    if (memory)
        munmap(memory, bytes);
}

void memory_clear(void *memory, size_t bytes)
{
    if (madvise(memory, bytes, MADV_DONTNEED) != 0)
        memset(memory, 0, bytes);
}

bool pool_open(struct pool *pool, uint32_t capacity, size_t block_bytes, bool resident)
{
    block_bytes = (block_bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    *pool = (struct pool){.block_bytes = block_bytes, .capacity = capacity};
    pool->memory = memory_reserve(capacity * block_bytes, resident);
    return pool->memory != NULL;
}

void pool_close(struct pool *pool)
{
    ASAN_UNPOISON_MEMORY_REGION(pool->memory, pool->touched * pool->block_bytes);
    memory_release(pool->memory, pool->capacity * pool->block_bytes);
}

void *pool_take(struct pool *pool)
{
    if (pool->used == pool->capacity)
        return NULL;
    pool->used++;
    void *block = pool->spare ? pool->spare : pool->memory + pool->touched++ * pool->block_bytes;
    ASAN_UNPOISON_MEMORY_REGION(block, pool->block_bytes);
    if (pool->spare)
        memcpy((void *)&pool->spare, block, sizeof pool->spare);
    return block;
}

void pool_give(struct pool *pool, void *block)
{
    memcpy(block, (const void *)&pool->spare, sizeof pool->spare);
    ASAN_POISON_MEMORY_REGION(block, pool->block_bytes);
    pool->spare = block;
    pool->used--;
}

void pool_give_all(struct pool *pool)
{
    ASAN_UNPOISON_MEMORY_REGION(pool->memory, pool->touched * pool->block_bytes);
    pool->spare = NULL;
    pool->used = pool->touched = 0;
}
