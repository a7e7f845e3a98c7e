#include "session_flags.h"

/* The fields above the two bits that the switch reads. A scale is stored plus one; 0 is no SYN. */
enum {
    SCALE_SHIFT = 2,
    SCALE_BITS = 4,
    SCALE_MASK = (1 << SCALE_BITS) - 1,
    ADOPTIONS_SHIFT = SCALE_SHIFT + 2 * SCALE_BITS,
    ADOPTIONS = 8,
    SESSION_KNOWN = ADOPTIONS << ADOPTIONS_SHIFT,
};

_Static_assert((SESSION_SPREAD | SESSION_BLOCKED) >> SCALE_SHIFT == 0, "the session flags overlap");
_Static_assert((int)SESSION_KNOWN < (int)SESSION_STRIPED, "the session flags overlap");

uint16_t flags_pack(const struct session_flags *flags)
{
    unsigned packed = flags->spread * SESSION_SPREAD | flags->blocked * SESSION_BLOCKED |
                      flags->striped * SESSION_STRIPED | flags->unfiltered * SESSION_UNFILTERED |
                      flags->known * SESSION_KNOWN | flags->adoptions << ADOPTIONS_SHIFT;
    for (unsigned side = CLIENT; side <= SERVER; side++)
        if (flags->syn_seen[side])
            packed |= (flags->scale[side] + 1U) << (SCALE_SHIFT + side * SCALE_BITS);
    return (uint16_t)packed;
}

struct session_flags flags_unpack(uint16_t packed)
{
    struct session_flags flags = {
        .spread = packed & SESSION_SPREAD,
        .blocked = packed & SESSION_BLOCKED,
        .known = packed & SESSION_KNOWN,
        .adoptions = (packed >> ADOPTIONS_SHIFT) % ADOPTIONS,
    };
    for (unsigned side = CLIENT; side <= SERVER; side++) {
        unsigned stored = packed >> (SCALE_SHIFT + side * SCALE_BITS) & SCALE_MASK;
        flags.syn_seen[side] = stored > 0;
        flags.scale[side] = (uint8_t)(stored > 0 ? stored - 1 : 0);
    }
    return flags;
}

/* The adoption count wraps. One that is slightly behind ours is from the previous home. */
bool flags_is_overtaken(const struct session_flags *own, uint16_t stamped)
{
    unsigned ahead = ((unsigned)(stamped >> ADOPTIONS_SHIFT) - own->adoptions) % ADOPTIONS;
    return stamped & SESSION_KNOWN && ahead > 0 && ahead < ADOPTIONS / 2;
}

bool flags_are_foreign(const struct session_flags *own, uint16_t stamped)
{
    struct session_flags theirs = flags_unpack(stamped);
    bool differs = theirs.adoptions != own->adoptions;
    for (unsigned side = CLIENT; side <= SERVER; side++)
        differs |= theirs.syn_seen[side] && theirs.scale[side] != own->scale[side];
    return theirs.known && differs;
}

void flags_count_adoption(struct session_flags *flags)
{
    flags->adoptions = (flags->adoptions + 1) % ADOPTIONS;
}
