/* Integer types, and reading and writing packet fields. Generated code passes constant sizes, so
 * each function compiles to an instruction or two. */
#ifndef SOFTSWITCH_BITS_H
#define SOFTSWITCH_BITS_H

#include <endian.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline, unused))
#define GOLDEN_RATIO 0x9e3779b97f4a7c15 /* odd, with well-mixed bits */
#define U128(high, low) ((u128)(high) << 64 | (low))

_Static_assert(__BYTE_ORDER == __LITTLE_ENDIAN, "table entries are read as little-endian integers");

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;
typedef int64_t i64;
typedef unsigned __int128 u128;
typedef __int128 i128;

enum { CACHE_LINE = 64 };

/* Clears a cache line at a time: for one large memset, GCC emits a slow-starting `rep stos`. */
INLINE void clear(void *lines, size_t bytes)
{
#pragma GCC unroll 32
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) {
        memset((u8 *)lines + offset, 0, CACHE_LINE);
        __asm__("" : "+r"(lines));
    }
}

INLINE void prefetch_ends(const void *start, const void *end)
{
    __builtin_prefetch(start);
    __builtin_prefetch((const u8 *)end - 1);
}

/* Keeps GCC from merging neighbouring fields into one load, which stalls behind narrow stores. */
INLINE u64 read_field(u64 value)
{
    return value;
}

INLINE u128 low_bits(unsigned width)
{
    return width >= 128 ? ~(u128)0 : ((u128)1 << width) - 1;
}

/* Reads a big-endian number of 1 to 8 bytes. */
INLINE u64 load_bytes(const u8 *from, unsigned count)
{
    u64 value = 0;
    if (count == 8) {
        memcpy(&value, from, 8);
        return be64toh(value);
    }
    if (count & 4) {
        u32 part;
        memcpy(&part, from, 4);
        value = be32toh(part);
    }
    if (count & 2) {
        u16 part;
        memcpy(&part, from + (count & 4), 2);
        value = value << 16 | be16toh(part);
    }
    return count & 1 ? value << 8 | from[count - 1] : value;
}

INLINE void store_bytes(u8 *to, unsigned count, u64 value)
{
    u64 ordered = htobe64(value << (64 - 8 * count));
    memcpy(to, &ordered, count);
}

/* Reads bits that lie within 8 bytes. */
INLINE u64 load_bits(const u8 *from, unsigned offset, unsigned width)
{
    unsigned count = (offset % 8 + width + 7) / 8;
    unsigned spare = 8 * count - offset % 8 - width;
    return load_bytes(from + offset / 8, count) >> spare & (u64)low_bits(width);
}

/* Shifts and clamps that act as on unbounded integers, even where C's own are undefined. */
#define DEFINE_ARITHMETIC(type)                                                                    \
    INLINE type shift_right_##type(type value, u64 count)                                          \
    {                                                                                              \
        const unsigned last = 8 * sizeof value - 1;                                                \
        return count <= last ? value >> count : value >> last >> 1;                                \
    }                                                                                              \
    INLINE type clamp_##type(type value, type low, type high)                                      \
    {                                                                                              \
        return value < low ? low : value > high ? high : value;                                    \
    }

#define DEFINE_UNSIGNED_ARITHMETIC(type)                                                           \
    DEFINE_ARITHMETIC(type)                                                                        \
    INLINE type shift_left_##type(type value, u64 count)                                           \
    {                                                                                              \
        return count < 8 * sizeof value ? value << count : 0;                                      \
    }                                                                                              \
    INLINE type sign_extend_##type(type value, unsigned width)                                     \
    {                                                                                              \
        type sign = shift_left_##type(1, width - 1);                                               \
        return ((value & (type)low_bits(width)) ^ sign) - sign;                                    \
    }

DEFINE_UNSIGNED_ARITHMETIC(u64)
DEFINE_UNSIGNED_ARITHMETIC(u128)
DEFINE_ARITHMETIC(i64)
DEFINE_ARITHMETIC(i128)

#endif
