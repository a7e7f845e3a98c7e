/* Chooses for each queued packet whether it goes to the home Suricata or skips it. */
#ifndef FANWALL_ROUTE_H
#define FANWALL_ROUTE_H

#include "home.h"

struct turn {
    unsigned quota[RESOURCES]; /* for how many more packets the session may use each */
    bool starved[RESOURCES];   /* it stopped for want of more */
};

/* Routes queued packets, as far as the turn allows. */
void route_packets(struct home *home, struct session *session, struct turn *turn);

#endif
