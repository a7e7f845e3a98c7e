/* Chooses for each queued packet whether it goes to the home Suricata or skips it. */
#ifndef FANWALL_ROUTE_H
#define FANWALL_ROUTE_H

#include "home.h"

/* Routes queued packets, using the home Suricata for at most `quantum` of them. Returns whether
 * the session stopped for want of another turn. */
bool route_packets(struct home *home, struct session *session, unsigned quantum);

#endif
