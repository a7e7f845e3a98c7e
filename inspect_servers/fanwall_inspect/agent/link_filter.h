/* Has the kernel choose which of the link's frames reach each of the agent's three sockets on it.
 *
 * The first gets this worker's packets and messages. The second is a doorbell, which gets only
 * those that cannot wait. Waking costs as much as dozens of packets, so while the agent expects a
 * stripe's next packets, or records that it cannot act on yet, it listens to the doorbell alone.
 * The third gets the CHALLENGEs, so that a SYN flood can overrun no ring but its own. */
#ifndef FANWALL_LINK_FILTER_H
#define FANWALL_LINK_FILTER_H

#include "server.h"

/* Each returns 0 or an errno. */
int link_filter(const struct ring *ring, const struct workers *workers, bool is_doorbell);
int link_filter_challenges(const struct ring *ring, const struct workers *workers);

#endif
