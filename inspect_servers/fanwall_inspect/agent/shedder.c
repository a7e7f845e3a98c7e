#include "shedder.h"

enum { INTERVAL_IN_TARGETS = 4 };

bool shedder_drops(struct shedder *shedder, uint64_t now, uint64_t delay, uint64_t target)
{
    if (delay < target) {
        *shedder = (struct shedder){0};
        return false;
    }
    bool drops = shedder->due != 0 && now >= shedder->due;
    if (drops || shedder->due == 0)
        shedder->due = now + INTERVAL_IN_TARGETS * target / ++shedder->drops;
    return drops;
}
