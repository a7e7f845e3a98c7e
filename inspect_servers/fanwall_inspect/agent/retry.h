/* When a home repeats a message that a helper has not answered, and when it gives the helper up. */
#ifndef FANWALL_RETRY_H
#define FANWALL_RETRY_H

#include "server.h"

#define FIRST_RETRY (30 * MILLISECOND)
enum { RETRY_DOUBLINGS = 3, MOST_RETRIES = 56 };

/* The controller normally fences a silent helper long before this. Without a controller, a home
 * may still move on once the helper's lease on the packets has run out. */
_Static_assert((MOST_RETRIES - RETRY_DOUBLINGS) * (FIRST_RETRY << RETRY_DOUBLINGS) > LEASE + SECOND,
               "a home could give up packets that a helper may still release");

struct retry {
    uint64_t due;
    uint32_t tries; /* counted, not timed, so that the home's own pauses are not blamed on others */
};

static inline struct retry retry_at(uint64_t due)
{
    return (struct retry){.due = due};
}

/* Returns whether it is time to repeat, and if so counts a try. */
static inline bool retry_fires(struct retry *retry, uint64_t now)
{
    if (now < retry->due)
        return false;
    retry->due = now + (FIRST_RETRY << smaller(++retry->tries, RETRY_DOUBLINGS));
    return true;
}

static inline bool retry_is_spent(const struct retry *retry)
{
    return retry->tries >= MOST_RETRIES;
}

#endif
