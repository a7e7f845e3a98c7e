/* Big-endian fields at any alignment, and arithmetic on counters that wrap. */
#ifndef FANWALL_BYTES_H
#define FANWALL_BYTES_H

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* With constant offsets and widths, each accessor compiles to a few instructions. */
#define FOLDED static inline __attribute__((always_inline))

FOLDED uint64_t load_bytes(const uint8_t *at, unsigned count)
{
    uint64_t value = 0;
    memcpy(&value, at, count);
    return be64toh(value) >> (64 - 8 * count);
}

FOLDED void store_bytes(uint8_t *at, unsigned count, uint64_t value)
{
    value = htobe64(value << (64 - 8 * count));
    memcpy(at, &value, count);
}

FOLDED uint64_t load_bits(const uint8_t *at, unsigned offset, unsigned width)
{
    unsigned count = (offset % 8 + width + 7) / 8;
    unsigned shift = 8 * count - offset % 8 - width;
    return load_bytes(at + offset / 8, count) >> shift & (UINT64_MAX >> (64 - width));
}

FOLDED void store_bits(uint8_t *at, unsigned offset, unsigned width, uint64_t value)
{
    unsigned count = (offset % 8 + width + 7) / 8;
    unsigned shift = 8 * count - offset % 8 - width;
    uint64_t mask = UINT64_MAX >> (64 - width) << shift;
    uint64_t others = 8 * count == width ? 0 : load_bytes(at + offset / 8, count) & ~mask;
    store_bytes(at + offset / 8, count, others | (value << shift & mask));
}

/* Multiplying by this spreads successive numbers evenly over 32 bits. */
#define GOLDEN_RATIO 0x9e3779b1U

static inline bool before(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) < 0;
}

static inline bool after(uint32_t a, uint32_t b)
{
    return (int32_t)(a - b) > 0;
}

static inline uint32_t earlier(uint32_t a, uint32_t b)
{
    return before(a, b) ? a : b;
}

static inline uint32_t later(uint32_t a, uint32_t b)
{
    return after(a, b) ? a : b;
}

static inline uint64_t smaller(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t larger(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

#endif
