/* SipHash-2-4, a keyed hash whose results tell nothing of its key. */
#ifndef FANWALL_SIPHASH_H
#define FANWALL_SIPHASH_H

#include <stddef.h>
#include <stdint.h>

struct siphash_key {
    uint64_t words[2];
};

uint64_t siphash(const struct siphash_key *key, const void *bytes, size_t length);

#endif
