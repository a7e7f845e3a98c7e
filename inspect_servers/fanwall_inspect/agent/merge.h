/* Puts the packets and records of a spread session back into tag order.
 *
 * A gap in the tags may be a slow helper, a lost frame or a packet that the switch dropped. So the
 * home asks every helper. The question queues behind all that the switch has sent to that helper,
 * which makes the answer final.  */
#ifndef FANWALL_MERGE_H
#define FANWALL_MERGE_H

#include "home.h"

/* A tag that is this far from the expected one means that the count has started afresh. */
enum { MERGE_WINDOW = 1 << 20 };

/* Starts at `tag`, once the helpers have discarded all before it and cancelled their orders. */
void merge_sync(struct home *home, struct session *session, uint32_t tag);

void merge_add(struct home *home, struct held *held);

/* The next packet in tag order, or NULL if that has yet to come. */
struct held *merge_next(struct home *home, struct session *session);

void merge_take_answer(struct session *session, const uint8_t *shim, const uint8_t *answer);

/* Asks about a gap that has lasted, or repeats the question. */
void merge_chase(struct home *home, struct session *session);

/* Drops the packets that came early, and forgets which tag is next. */
void merge_abandon(struct home *home, struct session *session);

#endif
