/* Notices when a session has so many suspects that the prefilter costs more than it saves. With
 * the probes before and after it, a suspect takes Suricata as long as about five packets. */
#ifndef FANWALL_DENSITY_H
#define FANWALL_DENSITY_H

#include "bytes.h"

/* The score rises while more than one packet in nine is suspect. */
enum { SUSPECT_POINTS = 8, SPARSE_SCORE = 16, DENSE_SCORE = 64, HIGHEST_SCORE = 128 };

struct density {
    uint8_t score;
    bool is_dense; /* the score has reached DENSE_SCORE, and not yet fallen to SPARSE_SCORE */
};

/* Counts a data packet of a tail. */
static inline void density_count(struct density *density, bool is_suspect)
{
    if (is_suspect)
        density->score = (uint8_t)smaller(density->score + SUSPECT_POINTS, HIGHEST_SCORE);
    else if (density->score > 0)
        density->score--;
    density->is_dense = density->score >= (density->is_dense ? SPARSE_SCORE + 1 : DENSE_SCORE);
}

/* Packets that go round the prefilter lower the score, so it is soon tried again. */
static inline bool density_bypasses_prefilter(const struct density *density)
{
    return density->score >= DENSE_SCORE;
}

#endif
