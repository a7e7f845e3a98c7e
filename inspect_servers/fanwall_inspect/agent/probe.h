/* Builds the marked, empty packets that the agent makes up. probes.py has the rules for them. */
#ifndef FANWALL_PROBE_H
#define FANWALL_PROBE_H

#include "packet.h"

enum { LONGEST_PROBE = 128 };

struct probe_plan {
    struct tuple tuple; /* TCP or UDP */
    uint32_t vlan;
    struct segment segment;
    enum probe question; /* 0 builds an unmarked TCP segment, which may be sent to a host */
};

/* Writes the packet from its VLAN tag or type on, and returns its length. */
size_t probe_build(uint8_t *out, const struct probe_plan *plan, const uint8_t *secret);

#endif
