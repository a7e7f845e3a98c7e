/* The 16 bits that the switch keeps for each session. Nothing else survives a change of home. */
#ifndef FANWALL_SESSION_FLAGS_H
#define FANWALL_SESSION_FLAGS_H

#include "tcp_shadow.h"

enum { SESSION_STRIPED = 0x4000 };

struct session_flags {
    bool spread;
    bool unfiltered;
    bool striped; /* helpers may hold some of its packets, so a new home must ask them first */
    bool blocked;
    bool known; /* some home has had the session */
    bool syn_seen[2];
    uint8_t scale[2];  /* the window scale in each side's SYN */
    uint8_t adoptions; /* changes of home, modulo 8 */
};

uint16_t flags_pack(const struct session_flags *flags);
struct session_flags flags_unpack(uint16_t packed);

/* Whether the flags on a packet show that another home has adopted the session since. */
bool flags_is_overtaken(const struct session_flags *own, uint16_t stamped);

/* Whether they come from another home, or from the controller after a restart of the switch. */
bool flags_are_foreign(const struct session_flags *own, uint16_t stamped);

void flags_count_adoption(struct session_flags *flags);

#endif
