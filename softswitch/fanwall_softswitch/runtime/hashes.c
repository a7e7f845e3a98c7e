#include "hashes.h"

/* Both CRCs are reflected, so their polynomials are too. */
static const u32 CRC16_POLYNOMIAL = 0xa001;
static const u32 CRC32_POLYNOMIAL = 0xedb88320;

static u32 crc16_steps[256];
static u32 crc32_steps[256];

static u32 crc_step(u32 remainder, u32 polynomial)
{
    for (int bit = 0; bit < 8; bit++)
        remainder = remainder >> 1 ^ (remainder & 1 ? polynomial : 0);
    return remainder;
}

__attribute__((constructor)) static void tabulate_crcs(void)
{
    for (u32 byte = 0; byte < 256; byte++) {
        crc16_steps[byte] = crc_step(byte, CRC16_POLYNOMIAL);
        crc32_steps[byte] = crc_step(byte, CRC32_POLYNOMIAL);
    }
}

static u32 crc(const u32 *steps, u32 remainder, const u8 *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++)
        remainder = remainder >> 8 ^ steps[(u8)remainder ^ bytes[i]];
    return remainder;
}

u64 hash_crc16(const u8 *bytes, size_t length)
{
    return crc(crc16_steps, 0, bytes, length);
}

u64 hash_crc32(const u8 *bytes, size_t length)
{
    return ~crc(crc32_steps, UINT32_MAX, bytes, length);
}

static u64 share_of_word(const u8 *bytes, size_t i)
{
    return i % 2 ? bytes[i] : (u64)bytes[i] << 8;
}

u64 hash_csum16(const u8 *bytes, size_t length)
{
    u64 sum = 0;
    size_t i = 0;
    for (; i + 4 <= length; i += 4)
        sum += load_bytes(bytes + i, 4);
    for (; i < length; i++)
        sum += share_of_word(bytes, i);
    return finish_csum16(sum);
}

u64 hash_xor16(const u8 *bytes, size_t length)
{
    u64 result = 0;
    for (size_t i = 0; i < length; i++)
        result ^= share_of_word(bytes, i);
    return result;
}

u64 hash_identity(const u8 *bytes, size_t length)
{
    return load_bytes(bytes, length < 8 ? (unsigned)length : 8);
}

void append_bits(struct bit_string *string, u128 value, unsigned width)
{
    while (width > 0) {
        unsigned room = 8 - string->bits % 8;
        unsigned taken = width < room ? width : room;
        u8 *byte = &string->bytes[string->bits / 8];
        width -= taken;
        *byte =
            (room == 8 ? 0 : *byte) | (u8)((value >> width & low_bits(taken)) << (room - taken));
        string->bits += taken;
    }
}

void append_payload(struct bit_string *string, const u8 *payload, size_t length)
{
    size_t start = (string->bits + 7) / 8;
    memcpy(string->bytes + start, payload, length);
    string->bits = 8 * (start + length);
}
