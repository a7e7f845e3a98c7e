/* Several agents on one interface, which the switch takes for one server. A session's slot chooses
 * the worker that is its home, and a stripe's number the one that holds that stripe. */
#ifndef FANWALL_WORKERS_H
#define FANWALL_WORKERS_H

#include "drop_log.h"

enum { HEARTBEAT_BODY_BYTES = HEARTBEAT_BYTES + CAUSES * CAUSE_COUNT_BYTES };

struct shared_heartbeat;

/* All zeros stands for the only worker. */
struct workers {
    uint32_t index;
    uint32_t others;
    struct shared_heartbeat *heartbeats; /* one for each worker, in shared memory */
};

/* Maps a file that all the workers have open, which also holds their drop log. A lone worker
 * needs no file. Returns 0 or an errno. */
int workers_join(struct workers *workers, int shared_file, struct drop_log **log);

/* Merges this worker's heartbeat. True means that `body` is now the whole server's, to be sent. */
bool workers_merge_heartbeat(struct workers *workers, uint8_t *body, uint64_t now);

#endif
