/* Packets per busy second would overstate a helper under a CPU cap, which runs at full speed until
 * its quota is spent. Only a helper that stays busy shows its capacity. So one with idle time is
 * credited with somewhat more than it did, and gets a larger share until all are equally busy. */
#include "capacity.h"

#define SHORTEST_SAMPLE (3 * TICK)
#define LONGEST_SAMPLE (8 * TICK)
enum { ENOUGH_PACKETS = 2048, FEWEST_PACKETS = 16 };

static const double IDLE_WEIGHT = 0.3; /* so an idle helper claims about 3 times what it did */
static const double SIGNIFICANT_LOAD = 0.3; /* a lighter load never lowers the estimate */
static const double GAIN = 0.15;

void capacity_observe(struct capacity *capacity, struct workload work, uint64_t homed,
                      uint64_t elapsed)
{
    /* Or a former home would be left out as slow, and so get no chance to show that it is not. */
    if (capacity->shared_with_home && homed == 0 && work.busy < elapsed / 2)
        *capacity = (struct capacity){0};
    capacity->shared_with_home |= work.finished > 0 && homed > 2 * (uint64_t)work.finished;
    if (work.finished == 0 && work.busy < elapsed / 2)
        return;
    capacity->work.busy += work.busy;
    capacity->work.finished += work.finished;
    capacity->elapsed += elapsed;
    work = capacity->work;
    elapsed = capacity->elapsed;
    bool is_stalled = work.finished < FEWEST_PACKETS && work.busy > elapsed / 2;
    uint64_t needed = work.finished >= ENOUGH_PACKETS ? SHORTEST_SAMPLE : LONGEST_SAMPLE;
    if (is_stalled || elapsed < needed)
        return;
    capacity->work = (struct workload){0};
    capacity->elapsed = 0;
    if (work.finished < FEWEST_PACKETS)
        return;

    double busy = (double)work.busy / SECOND;
    double idle = (double)(elapsed - smaller(work.busy, elapsed)) / SECOND;
    double sample = work.finished / (busy + IDLE_WEIGHT * idle);
    bool has_slowed = idle < busy / 16 && sample < capacity->estimate / 2;
    bool has_recovered = sample > 2 * capacity->estimate;
    if (has_slowed || has_recovered)
        capacity->estimate = sample;
    else if (sample > capacity->estimate || busy > SIGNIFICANT_LOAD * (busy + idle))
        capacity->estimate += GAIN * (sample - capacity->estimate);
}
