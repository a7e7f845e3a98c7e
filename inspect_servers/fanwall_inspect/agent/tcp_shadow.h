/* A copy of what Suricata's stream engine knows of a TCP session, kept by the same rules. */
#ifndef FANWALL_TCP_SHADOW_H
#define FANWALL_TCP_SHADOW_H

#include "packet.h"

enum side { CLIENT, SERVER };

enum phase {
    PHASE_NEW,
    PHASE_SYN_SENT,
    PHASE_SYN_RECEIVED,
    PHASE_ESTABLISHED,
    PHASE_UNTRACKED, /* closing, or on a course that the TCP shadow state does not follow; it is final */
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

struct tcp_shadow {
    struct stream streams[2];
    uint8_t phase;
    bool timestamps;
};

/* Sets which series of Suricata all TCP shadow states copy. Until it is called they copy 7. */
void shadow_follow_series(unsigned series);

void shadow_track(struct tcp_shadow *shadow, enum side from, const struct segment *segment);

/* Established, with no data outside the window and no ACK of unseen data. */
bool shadow_is_steady(const struct tcp_shadow *shadow);

/* Whether an ordinary segment would raise no stream event and leave the TCP shadow state steady. */
bool shadow_accepts(const struct tcp_shadow *shadow, enum side from, const struct segment *segment);

/* An empty ACK that changes nothing in a steady TCP shadow state. */
struct segment shadow_idle_ack(const struct tcp_shadow *shadow, enum side from);

/* The next empty ACK that brings `seen` towards `real`, which is `seen` after further accepted
 * segments. Returns false once they agree. */
bool shadow_next_feed(const struct tcp_shadow *seen, const struct tcp_shadow *real, enum side *from,
                      struct segment *feed);

/* Whether `real` is as far ahead of `seen` as a short run of feeds can bridge. */
bool shadow_is_far_ahead(const struct tcp_shadow *seen, const struct tcp_shadow *real);

#endif
