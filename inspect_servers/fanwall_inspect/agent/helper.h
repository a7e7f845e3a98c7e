/* The helper's role: it keeps the packets of its stripes, runs them through the prefilter, and
 * tells their homes about them. orders.h has what the homes then ask of it. */
#ifndef FANWALL_HELPER_H
#define FANWALL_HELPER_H

#include "stripes.h"

struct helper {
    struct server *server;
    struct stripes stripes;
    uint64_t records_due; /* when the records of unfinished stripes go out, or NEVER */
    uint32_t finished;    /* packets that it has dealt with since the last tick */
};

/* Takes an INSPECT frame that names this helper. */
void helper_receive(struct helper *helper, const uint8_t *frame, size_t length);

static inline bool helper_awaits_prefilter(const struct helper *helper)
{
    return !TAILQ_EMPTY(&helper->stripes.waiting);
}

/* Judges up to `most` of the packets that wait for the prefilter, the oldest stripe's first. */
void helper_prefilter(struct helper *helper, unsigned most);

/* Sends the records of those places in a stripe. None of them may wait for the prefilter. */
void helper_send_records(struct helper *helper, struct stripe *stripe, uint64_t places);

/* Repeats the last record of each stripe that has waited long. A home notices lost records only by
 * a later tag, and a session that has paused sends none. */
void helper_remind_homes(struct helper *helper);

/* Hands the packets at those places to their home, and frees them but not their stripe. */
void helper_forward(struct helper *helper, struct stripe *stripe, uint64_t places,
                    enum verdict verdict, bool recalled);

/* Sends the records that are due. */
void helper_settle(struct helper *helper);

/* Comes before a change of the rules, after which earlier verdicts count for nothing. */
void helper_forget_verdicts(struct helper *helper);

#endif
