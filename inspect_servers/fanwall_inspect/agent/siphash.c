#include "siphash.h"

#include "bytes.h"

FOLDED uint64_t rotated(uint64_t word, unsigned bits)
{
    return word << bits | word >> (64 - bits);
}

FOLDED void half_round(uint64_t *a, uint64_t *b, uint64_t *c, uint64_t *d, unsigned b_bits,
                       unsigned d_bits)
{
    *a += *b;
    *c += *d;
    *b = rotated(*b, b_bits) ^ *a;
    *d = rotated(*d, d_bits) ^ *c;
    *a = rotated(*a, 32);
}

FOLDED void mix(uint64_t *v, unsigned rounds)
{
    for (unsigned i = 0; i < rounds; i++) {
        half_round(&v[0], &v[1], &v[2], &v[3], 13, 16);
        half_round(&v[2], &v[1], &v[0], &v[3], 17, 21);
    }
}

FOLDED void absorb(uint64_t *v, uint64_t word)
{
    v[3] ^= word;
    mix(v, 2);
    v[0] ^= word;
}

uint64_t siphash(const struct siphash_key *key, const void *bytes, size_t length)
{
    uint64_t v[] = {
        key->words[0] ^ 0x736f6d6570736575, key->words[1] ^ 0x646f72616e646f6d,
        key->words[0] ^ 0x6c7967656e657261, key->words[1] ^ 0x7465646279746573,
    };
    const uint8_t *at = bytes;
    uint64_t word = 0;
    for (size_t i = 0; i < length / sizeof word; i++, at += sizeof word) {
        memcpy(&word, at, sizeof word);
        absorb(v, le64toh(word));
    }
    word = 0;
    memcpy(&word, at, length % sizeof word);
    absorb(v, le64toh(word) | (uint64_t)length << 56);
    v[2] ^= 0xff;
    mix(v, 4);
    return v[0] ^ v[1] ^ v[2] ^ v[3];
}
