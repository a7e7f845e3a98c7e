/* The verdicts that a home expects from one worker of a helper. They come in order, so one that
 * is passed over is lost, and only a silent helper needs a deadline. */
#ifndef FANWALL_WAITS_H
#define FANWALL_WAITS_H

#include "session.h"

#ifndef WAITS /* a power of two; tests make it small */
#define WAITS 4096
#endif

struct wait {
    struct held *held; /* NULL once the packet no longer waits */
    uint64_t since;
    uint32_t slot;
    uint32_t tag;
    uint16_t epoch;
    bool answered;
};

struct waits {
    uint32_t oldest;
    uint32_t next;
    bool silent;    /* past its deadline: nothing waits for it until it is heard again */
    uint64_t heard;
    uint64_t pause; /* its longest recent silence while it had work */
    struct wait entries[WAITS];
};

struct home;

/* How many of a home's lists of waits may hold any. */
unsigned waits_in_use(const struct home *home);

/* Comes before the packet is queued, since it may route and free any packet that is. */
void waits_make_room(struct home *home, uint8_t helper, const uint8_t *shim);

/* `held` is NULL if the home did not keep the packet. */
void waits_add(struct home *home, uint8_t helper, const uint8_t *shim, struct held *held);

void waits_settle(struct home *home, uint8_t helper, const uint8_t *verdict, bool same_rules);

/* Sends home whatever waits for a helper that is past its deadline. */
void waits_expire(struct home *home);

/* The packet is going home whatever its verdict. */
void waits_cancel(struct held *held);

#endif
