/* How many packets a second the server could carry as a helper. */
#ifndef FANWALL_CAPACITY_H
#define FANWALL_CAPACITY_H

#include "server.h"

struct workload {
    uint64_t busy; /* time with packets waiting */
    uint32_t finished;
};

struct capacity {
    double estimate; /* 0 until measured */
    struct workload work;
    uint64_t elapsed;
    bool shared_with_home; /* the estimate is from a time when the server was a busy home too */
};

/* `homed` is how many packets the server received as a home meanwhile. */
void capacity_observe(struct capacity *capacity, struct workload work, uint64_t homed,
                      uint64_t elapsed);

#endif
