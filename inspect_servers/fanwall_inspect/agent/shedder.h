/* Drops a session's packets early, so that its sender slows down before the buffers fill. */
#ifndef FANWALL_SHEDDER_H
#define FANWALL_SHEDDER_H

#include <stdbool.h>
#include <stdint.h>

struct shedder {
    uint64_t due; /* when to drop next; 0 while the delay is below the target */
    uint32_t drops;
};

/* Whether to drop an arriving packet; `delay` is the age of its session's oldest. As in CoDel,
 * drops begin once the delay has stayed above the target for an interval, and then speed up. */
bool shedder_drops(struct shedder *shedder, uint64_t now, uint64_t delay, uint64_t target);

#endif
