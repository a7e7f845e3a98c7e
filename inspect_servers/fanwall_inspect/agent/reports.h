/* Reports on single sessions, queued for the controller. A flood can overflow the queue, and then
 * only the heartbeat's counters are complete. */
#ifndef FANWALL_REPORTS_H
#define FANWALL_REPORTS_H

#include "server.h"

enum { QUEUED_REPORTS = 8192 };

struct reports {
    uint32_t oldest;
    uint32_t next;
    /* By a hash of session and cause: where its newest report is, so that repeats merge into it. */
    uint32_t latest[QUEUED_REPORTS];
    uint8_t queue[QUEUED_REPORTS][REPORT_BYTES];
    uint8_t overflow[REPORT_BYTES];
};

/* Finds or starts the unsent report_h for a session and a cause, for the caller to fill in. */
uint8_t *reports_open(struct reports *reports, uint32_t slot, uint16_t epoch, enum cause cause);

/* Sends the oldest queued reports, in at most that many frames. */
void reports_send(struct reports *reports, struct server *server, unsigned frames);

static inline bool reports_are_sent(const struct reports *reports)
{
    return reports->oldest == reports->next;
}

#endif
