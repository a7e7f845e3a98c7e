#include "proven.h"

static struct proof *find(struct proven *proven, uint64_t source, uint64_t now)
{
    struct proof *set = proven->sets[source % PROVEN_SETS];
    for (size_t way = 0; way < PROVEN_WAYS; way++)
        if (set[way].source == source && now < set[way].expires)
            return &set[way];
    return NULL;
}

static struct proof *replace_oldest(struct proven *proven, uint64_t source)
{
    struct proof *set = proven->sets[source % PROVEN_SETS];
    struct proof *oldest = set;
    for (size_t way = 1; way < PROVEN_WAYS; way++)
        if (set[way].expires < oldest->expires)
            oldest = &set[way];
    *oldest = (struct proof){.source = source};
    return oldest;
}

void proven_add(struct proven *proven, uint64_t source, uint64_t now)
{
    struct proof *proof = find(proven, source, now);
    if (!proof)
        proof = replace_oldest(proven, source);
    proof->expires = now + PROOF_LIFETIME;
    proof->credit = (uint32_t)smaller(proof->credit + SYNS_PER_PROOF, MOST_CREDIT);
}

bool proven_spend(struct proven *proven, uint64_t source, uint64_t now)
{
    struct proof *proof = find(proven, source, now);
    if (!proof || proof->credit == 0)
        return false;
    proof->credit--;
    return true;
}
