/* Which session each of the switch's slots has at this home. */
#ifndef FANWALL_SLOTS_H
#define FANWALL_SLOTS_H

#include "home.h"

/* The session that the shim names, if it is here. */
struct session *slots_find(const struct home *home, const uint8_t *shim);

/* The same, but it opens the session if need be, and retires the slot's last one. `tuple` has the
 * client first. It and `segment` are NULL if the packet does not show them. `direct` is false for
 * a helper's message, which may be late. Returns NULL if it is, or if there is no room. */
struct session *slots_claim(struct home *home, const uint8_t *shim, const struct tuple *tuple,
                            const struct segment *segment, bool direct);

/* Gives a session the tuple and VLAN of its first whole packet. */
void slots_name(struct home *home, struct session *session, const struct tuple *tuple,
                uint32_t vlan, bool is_syn);

#endif
