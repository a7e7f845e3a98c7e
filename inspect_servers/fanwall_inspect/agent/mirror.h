/* A copy of what Suricata's stream engine knows of a TCP session, kept by the same rules. */
#ifndef FANWALL_MIRROR_H
#define FANWALL_MIRROR_H

#include "packet.h"

enum side { CLIENT, SERVER };

enum phase {
    PHASE_NEW,
    PHASE_SYN_SENT,
    PHASE_SYN_RECEIVED,
    PHASE_ESTABLISHED,
    PHASE_UNTRACKED, /* closing, or on a course that the mirror does not follow; it is final */
};

/* What one side sends. The names are Suricata's. */
struct stream {
    uint32_t next_seq;
    uint32_t last_ack; /* from the other side, as are the next three */
    uint32_t next_win;
    uint32_t window;
    uint8_t scale;
    uint32_t last_ts;
};

struct mirror {
    struct stream streams[2];
    uint8_t phase;
    bool timestamps;
};

/* Sets which series of Suricata all mirrors copy. Until it is called they copy 7. */
void mirror_follow_series(unsigned series);

void mirror_track(struct mirror *mirror, enum side from, const struct segment *segment);

/* Established, with no data outside the window and no ACK of unseen data. */
bool mirror_is_steady(const struct mirror *mirror);

/* Whether an ordinary segment would raise no stream event and leave the mirror steady. */
bool mirror_accepts(const struct mirror *mirror, enum side from, const struct segment *segment);

/* An empty ACK that changes nothing in a steady mirror. */
struct segment mirror_idle_ack(const struct mirror *mirror, enum side from);

/* The next empty ACK that brings `seen` towards `real`, which is `seen` after further accepted
 * segments. Returns false once they agree. */
bool mirror_next_feed(const struct mirror *seen, const struct mirror *real, enum side *from,
                      struct segment *feed);

/* Whether `real` is as far ahead of `seen` as a short run of feeds can bridge. */
bool mirror_is_far_ahead(const struct mirror *seen, const struct mirror *real);

#endif
