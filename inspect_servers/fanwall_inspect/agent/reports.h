/* News of single sessions, on its way to the controller. A flood can fill the queue, and then
 * only the heartbeat's counters are complete. */
#ifndef FANWALL_REPORTS_H
#define FANWALL_REPORTS_H

#include "server.h"

enum { QUEUED_REPORTS = 8192 };

struct reports {
    uint32_t oldest;
    uint32_t next;
    uint32_t latest[QUEUED_REPORTS]; /* positions, by a hash of the session and the cause */
    uint8_t queue[QUEUED_REPORTS][REPORT_BYTES];
    uint8_t overflow[REPORT_BYTES];
};

/* The unsent report_h for a session and a cause, which the caller adds to. */
uint8_t *reports_open(struct reports *reports, uint32_t slot, uint16_t epoch, enum cause cause);

/* Sends a tick's share. */
void reports_send(struct reports *reports, struct server *server);

#endif
