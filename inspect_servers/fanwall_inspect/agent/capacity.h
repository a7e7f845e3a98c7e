/* How many packets a second the filter could judge. */
#ifndef FANWALL_CAPACITY_H
#define FANWALL_CAPACITY_H

#include "suricata.h"

struct capacity {
    double estimate; /* 0 until measured */
    struct workload work;
    uint64_t elapsed;
};

void capacity_observe(struct capacity *capacity, struct workload work, uint64_t elapsed);

#endif
