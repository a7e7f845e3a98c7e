/* Has judged packets leave in tag order, from here or from their helpers.
 *
 * A run is consecutive packets of one stripe at one helper. The home orders a chain of runs at
 * once. Each helper sends its run and then a GO to the next, on the same link, so the switch has
 * queued one run before the next starts. The last helper tells the home, whose own packets and
 * further orders wait until then. */
#ifndef FANWALL_DEPART_H
#define FANWALL_DEPART_H

#include "home.h"

/* Takes a packet whose fate is settled. */
void depart_add(struct home *home, struct held *held);

/* Sends or orders what can go now. */
void depart_proceed(struct home *home, struct session *session);

/* Every packet before `turn` has left. */
void depart_take_done(struct home *home, struct session *session, uint32_t turn);

/* Repeats an order that is unanswered, or gives up the run of a helper that is fenced. */
void depart_chase(struct home *home, struct session *session);

/* Drops all that has not left. */
void depart_abandon(struct home *home, struct session *session);

#endif
