#include "session.h"

/* Above the two bits that the switch reads. A side's scale is stored plus one; 0 means no SYN. */
enum {
    SCALE_SHIFT = 2,
    SCALE_BITS = 4,
    SCALE_MASK = (1 << SCALE_BITS) - 1,
    ADOPTIONS_SHIFT = SCALE_SHIFT + 2 * SCALE_BITS,
    ADOPTIONS = 8,
    NOTE_KNOWN = ADOPTIONS << ADOPTIONS_SHIFT,
};

_Static_assert((NOTE_SPREAD | NOTE_BLOCKED) >> SCALE_SHIFT == 0, "the note's fields overlap");

uint16_t note_pack(const struct note *note)
{
    unsigned packed = (note->spread ? NOTE_SPREAD : 0) | (note->blocked ? NOTE_BLOCKED : 0) |
                      (note->known ? NOTE_KNOWN : 0) | note->adoptions << ADOPTIONS_SHIFT;
    for (unsigned side = CLIENT; side <= SERVER; side++)
        if (note->syn_seen[side])
            packed |= (note->scale[side] + 1U) << (SCALE_SHIFT + side * SCALE_BITS);
    return (uint16_t)packed;
}

struct note note_unpack(uint16_t packed)
{
    struct note note = {
        .spread = packed & NOTE_SPREAD,
        .blocked = packed & NOTE_BLOCKED,
        .known = packed & NOTE_KNOWN,
        .adoptions = (packed >> ADOPTIONS_SHIFT) % ADOPTIONS,
    };
    for (unsigned side = CLIENT; side <= SERVER; side++) {
        unsigned stored = packed >> (SCALE_SHIFT + side * SCALE_BITS) & SCALE_MASK;
        note.syn_seen[side] = stored > 0;
        note.scale[side] = (uint8_t)(stored > 0 ? stored - 1 : 0);
    }
    return note;
}

/* A count that is a little behind comes from the last home's final releases. */
bool note_is_overtaken(const struct note *own, uint16_t stamped)
{
    unsigned ahead = ((unsigned)(stamped >> ADOPTIONS_SHIFT) - own->adoptions) % ADOPTIONS;
    return stamped & NOTE_KNOWN && ahead > 0 && ahead < ADOPTIONS / 2;
}

void note_count_adoption(struct note *note)
{
    note->adoptions = (note->adoptions + 1) % ADOPTIONS;
}
