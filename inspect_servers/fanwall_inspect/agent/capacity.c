/* Packets per busy second will not do. Under a CPU cap the filter runs at full speed until its
 * quota is spent, so any load that it can bear makes it look uncapped. Only a filter that stays
 * busy shows its capacity. One with time to spare is credited with a little more than it did,
 * which earns it a larger share, until it stays busy too. */
#include "capacity.h"

#define SHORTEST_SAMPLE (3 * TICK)
#define LONGEST_SAMPLE SECOND
enum { ENOUGH_PACKETS = 256, FEWEST_PACKETS = 16 };

static const double IDLE_WEIGHT = 0.7; /* so an idle filter claims 1.4 times what it did */
static const double SATURATED = 0.9;
static const double GAIN = 0.5;

void capacity_observe(struct capacity *capacity, struct workload work, uint64_t elapsed)
{
    capacity->work.busy += work.busy;
    capacity->work.answered += work.answered;
    capacity->elapsed += elapsed;
    work = capacity->work;
    elapsed = capacity->elapsed;
    if (elapsed < (work.answered >= ENOUGH_PACKETS ? SHORTEST_SAMPLE : LONGEST_SAMPLE))
        return;
    capacity->work = (struct workload){0};
    capacity->elapsed = 0;
    if (work.answered < FEWEST_PACKETS)
        return;

    double busy = (double)work.busy / SECOND;
    double idle = (double)(elapsed - smaller(work.busy, elapsed)) / SECOND;
    double sample = work.answered / (busy + IDLE_WEIGHT * idle);
    if (capacity->estimate == 0)
        capacity->estimate = sample;
    else if (sample > capacity->estimate || busy > SATURATED * (busy + idle))
        capacity->estimate += GAIN * (sample - capacity->estimate);
}
