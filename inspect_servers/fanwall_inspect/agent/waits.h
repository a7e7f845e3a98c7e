/* The verdicts that a home expects from one worker of a helper. They arrive in order, so a skipped
 * one is known to be lost, and a deadline is needed only for a helper that falls silent. */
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
    bool silent;    /* the helper missed its deadline; no packet waits until it answers */
    uint64_t heard;
    uint64_t pause; /* the helper's longest recent silence while it had work */
    struct wait entries[WAITS];
};

struct home;

/* How many lists at the start of `home->waits` may have entries. */
unsigned waits_in_use(const struct home *home);

/* Call this before queueing the packet, since it may route and free any queued packet. */
void waits_make_room(struct home *home, uint8_t helper, const uint8_t *shim);

/* `held` is NULL if the home did not keep the packet. */
void waits_add(struct home *home, uint8_t helper, const uint8_t *shim, struct held *held);

void waits_take_verdict(struct home *home, uint8_t helper, const uint8_t *verdict, bool same_rules);

/* Sends to the home Suricata every packet that waits for a helper past its deadline. */
void waits_expire(struct home *home);

/* Stops waiting for the packet's verdict. */
void waits_cancel(struct held *held);

#endif
