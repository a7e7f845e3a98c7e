/* The packets that a helper holds for their homes, by stripe. */
#ifndef FANWALL_STRIPES_H
#define FANWALL_STRIPES_H

#include <sys/queue.h>

#include "pool.h"
#include "server.h"

enum { STRIPE_CELLS = 1 << 12 };

struct kept {
    uint64_t arrived;
    struct segment segment;
    uint16_t length;
    uint16_t payload_at;
    uint8_t frame[];
};

/* As order_h describes it. */
struct order {
    bool is_pending;
    bool repeat;
    uint8_t next_helper;
    uint32_t first;
    uint32_t last;
    uint32_t next_tag;
    uint64_t release;
};

struct stripe_name {
    uint32_t slot;
    uint32_t start; /* its first tag */
    uint16_t epoch;
    uint8_t home;
};

struct stripe {
    TAILQ_ENTRY(stripe) among_all;
    TAILQ_ENTRY(stripe) among_waiting;
    struct stripe *next_alike;
    struct stripe_name name;
    struct tuple tuple; /* with the client first */
    uint32_t vlan;
    uint16_t session_flags; /* as the switch put them on the latest packet */
    uint64_t recorded_at;   /* when the home was last sent any of its records */
    bool is_complete;       /* its last tag has come */

    /* These have a bit for each place in the stripe. */
    uint64_t held;
    uint64_t waiting; /* for the prefilter */
    uint64_t clean;
    uint64_t unrecorded; /* the home has yet to be told of them */

    uint32_t turn; /* every packet of the session before this tag has left, or never will */
    struct order order;
    struct kept *packets[STRIPE_PACKETS];
};

struct stripes {
    struct server *server;
    struct pool stripes;
    struct pool packets;
    TAILQ_HEAD(, stripe) all;     /* the oldest first */
    TAILQ_HEAD(, stripe) waiting; /* those with packets for the prefilter, likewise */
    struct stripe *cells[STRIPE_CELLS];
};

/* The loop's body may free `stripe`, but no other. */
#define EACH_STRIPE(stripe, stripes)                                                               \
    for (struct stripe *next_, *(stripe) = TAILQ_FIRST(&(stripes)->all);                           \
         (stripe) && (next_ = TAILQ_NEXT(stripe, among_all), true); (stripe) = next_)

#define EACH_PLACE(place, places)                                                                  \
    for (uint64_t rest_ = (places), (place) = 0;                                                   \
         rest_ && ((place) = (uint64_t)__builtin_ctzll(rest_), true); rest_ &= rest_ - 1)

bool stripes_open(struct stripes *stripes, uint32_t packets);
void stripes_close(struct stripes *stripes);

/* The stripe that a shim's slot, epoch and tag name, at the given home. */
struct stripe_name stripe_named(const uint8_t *shim, uint8_t home);

struct stripe *stripes_find(struct stripes *stripes, struct stripe_name name);

/* Copies a frame into its stripe, which it opens if need be. Returns that, or NULL if there is no
 * room or the packet does not belong with the stripe's others. */
struct stripe *stripes_keep(struct stripes *stripes, const uint8_t *frame, size_t length,
                            const struct packet *packet);

/* The places in a stripe whose tags are before `tag`. */
uint64_t stripe_places_before(const struct stripe *stripe, uint32_t tag);

/* Sets which of a stripe's packets wait for the prefilter. */
void stripe_set_waiting(struct stripes *stripes, struct stripe *stripe, uint64_t places);

/* Frees the packets at those places, but not the stripe. */
void stripe_free_packets(struct stripes *stripes, struct stripe *stripe, uint64_t places);

/* The same for packets that the home may not know to be lost, which are therefore counted. */
void stripe_abandon(struct stripes *stripes, struct stripe *stripe, uint64_t places);

/* Frees the stripe if it has no packet left. */
void stripe_tidy(struct stripes *stripes, struct stripe *stripe);

/* Abandons the packets that arrived before `time`. */
void stripes_expire(struct stripes *stripes, uint64_t time);

#endif
