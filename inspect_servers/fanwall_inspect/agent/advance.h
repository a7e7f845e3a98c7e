/* Takes a session as far as it can go after each event, and lets sessions take turns. */
#ifndef FANWALL_ADVANCE_H
#define FANWALL_ADVANCE_H

#include "home.h"

/* Merges, routes and releases what it can. A retired session may be gone afterwards. */
void advance_session(struct home *home, struct session *session);

/* Takes a new packet or record, and sheds it if its session is too far behind. */
void advance_add(struct home *home, struct held *held);

/* Gives the room at the home Suricata to the sessions that wait for it, in turn. */
void advance_waiting(struct home *home);

/* Lets the sessions that wait for the prefilter use it in turn, for `most` packets in all. */
void advance_prefilter(struct home *home, unsigned most);

/* Acts on the timers of the sessions that wait for helpers. */
void advance_chase(struct home *home);

/* Takes an answer from Suricata. `frame` is what came back, if it passed. */
void advance_take_answer(struct home *home, const struct answer *answer, const uint8_t *frame,
                         size_t length);

#endif
