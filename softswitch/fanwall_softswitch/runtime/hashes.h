/* The hash and checksum algorithms of v1model. */
#ifndef SOFTSWITCH_HASHES_H
#define SOFTSWITCH_HASHES_H

#include "bits.h"

/* The input of a hash whose layout depends on the packet. Its last byte is padded with zeros. */
struct bit_string {
    u8 *bytes;
    size_t bits;
};

void append_bits(struct bit_string *string, u128 value, unsigned width);
void append_payload(struct bit_string *string, const u8 *payload, size_t length);

u64 hash_crc16(const u8 *bytes, size_t length);
u64 hash_crc32(const u8 *bytes, size_t length);
u64 hash_csum16(const u8 *bytes, size_t length);
u64 hash_identity(const u8 *bytes, size_t length);
u64 hash_xor16(const u8 *bytes, size_t length);

/* The Internet checksum, from a sum of 16-bit or 32-bit words. */
INLINE u64 finish_csum16(u64 sum)
{
    u32 low = (u32)sum;
    u32 folded = low + (u32)(sum >> 32);
    folded += folded < low;
    return (u16)(~(folded + (folded << 16 | folded >> 16)) >> 16);
}

#endif
