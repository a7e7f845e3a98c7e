/* The sources that have proved their address, in a table of a fixed size. */
#ifndef FANWALL_PROVEN_H
#define FANWALL_PROVEN_H

#include "server.h"

enum { PROVEN_SETS = 1 << 14, PROVEN_WAYS = 4 };

/* A proof is good for only so many SYNs, so that a guessed cookie gains little. */
enum { SYNS_PER_PROOF = 64, MOST_CREDIT = 64 * SYNS_PER_PROOF };
#define PROOF_LIFETIME (60 * SECOND)

struct proven {
    struct proof {
        uint64_t source;
        uint64_t expires;
        uint32_t credit; /* SYNs that may still pass */
    } sets[PROVEN_SETS][PROVEN_WAYS];
};

/* `source` is a keyed hash, so that no sender can choose whose proof it pushes out. */
void proven_add(struct proven *proven, uint64_t source, uint64_t now);

/* Spends the credit for one SYN, and returns whether there was any. */
bool proven_spend(struct proven *proven, uint64_t source, uint64_t now);

#endif
