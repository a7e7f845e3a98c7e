/* The helper's role: runs copies of spread packets through the filter, and reports to homes. */
#ifndef FANWALL_HELPER_H
#define FANWALL_HELPER_H

#include "suricata.h"

enum { VERDICTS_PER_FRAME = 40 }; /* so that a frame fits the smallest MTU, 576 */

struct verdict_batch {
    uint16_t count;
    uint8_t verdicts[VERDICTS_PER_FRAME][VERDICT_BYTES];
};

struct home;

struct helper {
    struct server *server;
    struct suricata *filter;
    struct home *home; /* this server's own home role, whose verdicts bypass the switch */
    uint64_t pending;  /* a bit for each batch that is not empty */
    struct verdict_batch batches[MAX_SERVERS + 1];
};

/* Takes an INSPECT frame that needs a verdict. */
void helper_receive(struct helper *helper, const uint8_t *frame, size_t length);

void helper_take_answer(struct helper *helper, const struct answer *answer);

/* Gives up on every packet that the filter has not answered. */
void helper_abandon(struct helper *helper);

void helper_flush(struct helper *helper);

/* Whether the filter can take more work without overflowing its ring or answering too late. */
bool filter_has_room(struct suricata *filter);

#endif
