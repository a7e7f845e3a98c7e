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
    PHASE_UNTRACKED, /* final: closing, or in a state that the shadow does not model */
};

/* What one side sends. The names are Suricata's. */
struct stream {
    uint32_t next_seq;
    uint32_t last_ack; /* this and the next three fields are set by the other side's ACKs */
    uint32_t next_win;
    uint32_t window;
    uint8_t scale;
    uint32_t last_ts;
};

struct tcp_shadow {
    struct stream streams[2];
    uint32_t isn; /* the client's */
    uint8_t phase;
    bool timestamps;
};

/* Sets the major version of Suricata whose rules all shadow states follow. The default is 7. */
void shadow_follow_series(unsigned series);

void shadow_track(struct tcp_shadow *shadow, enum side from, const struct segment *segment);

/* Whether the segment is an empty ACK or SYN-ACK that acknowledges something other than the waiting
 * client's SYN, as a challenge ACK or a SYN cookie does. Suricata learns nothing from it. */
bool shadow_is_wrong_answer(const struct tcp_shadow *shadow, enum side from,
                            const struct segment *segment);

/* Steady means established, with no data outside the window and no ACK of unseen data. */
bool shadow_is_steady(const struct tcp_shadow *shadow);

/* Whether an ordinary segment would raise no stream event and leave the TCP shadow state steady. */
bool shadow_accepts(const struct tcp_shadow *shadow, enum side from, const struct segment *segment);

/* An empty ACK that changes nothing in a steady TCP shadow state. */
struct segment shadow_idle_ack(const struct tcp_shadow *shadow, enum side from);

/* The next empty ACK that brings `seen` towards `real`, which is `seen` after further accepted
 * segments. Returns false once they agree. */
bool shadow_next_update(const struct tcp_shadow *seen, const struct tcp_shadow *real,
                        enum side *from, struct segment *update);

/* Whether `real` is so far ahead of `seen` that a short run of updates could only just catch up. */
bool shadow_is_far_ahead(const struct tcp_shadow *seen, const struct tcp_shadow *real);

#endif
