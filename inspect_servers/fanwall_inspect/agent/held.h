/* A packet that a home has yet to release or drop. The home may have its bytes, or only a record
 * of it while a helper keeps the bytes.
 *
 *            +-> AT_HOME -+-> PASSED ----------------------+
 *   QUEUED --+            +-> DROPPED -> DISCARDED         +-> leaves, in tag order
 *            +-> BARRIER ---> SKIPPED ---------------------+
 *            +--------------> SKIPPED
 *
 * A failed barrier turns BARRIER, and the SKIPPED packets behind it, into RETRY -> AT_HOME. */
#ifndef FANWALL_HELD_H
#define FANWALL_HELD_H

#include "packet.h"

enum state {
    STATE_QUEUED,    /* its route is not chosen yet */
    STATE_RETRY,     /* it must go to the home Suricata after all, or for a second time */
    STATE_AT_HOME,   /* inside the home Suricata */
    STATE_BARRIER,   /* it skips, as do those behind it, if the probes sent for it pass */
    STATE_SKIPPED,   /* this and the following states are final */
    STATE_PASSED,
    STATE_REJECT,    /* made by Suricata, for a `reject` rule */
    STATE_DROPPED,   /* for `cause`, which is counted when its turn comes */
    STATE_DISCARDED, /* dropped and counted. It keeps its place so that no tag seems missing */
};

/* Judged packets of one stripe that one helper keeps. The first one's record stands for them all,
 * since the others would have left the CPU's cache by the time that the helper has sent them. */
struct run {
    uint64_t release; /* a place_bit for each that is to leave */
    uint32_t last;    /* tag */
    uint8_t followers;
    uint8_t spread; /* as for the counters */
    uint8_t cleared;
    bool is_ordered;
};

struct held {
    struct held *next;       /* in its session's queue, or among the departures */
    struct held *next_alike; /* in the home's index, while it is early or recalled */
    struct session *session;
    uint8_t *frame; /* from the MAC addresses on, or NULL if the bytes are not here */
    uint64_t arrived;
    struct segment segment;
    struct run run; /* among the departures */
    uint32_t tag;
    uint32_t generation; /* of the rule set under which it came, or got its verdict */
    uint32_t fragment_id;
    uint16_t length;
    uint16_t payload_at;
    uint8_t state;
    uint8_t cause;     /* once this is set, the packet never leaves */
    uint8_t verdict;   /* of a prefilter: a helper's, or the home's own */
    uint8_t helper;    /* the server that keeps its bytes, or 0 */
    uint8_t from;
    uint8_t term;      /* under which it came */
    uint8_t tag_bytes; /* of its VLAN tags */
    uint8_t restarts;  /* how often it has made its session move to a new flow */
    bool judged_here;  /* the verdict is the home's own */
    bool recalled;     /* the helper has been asked for its bytes */
    bool copy;         /* it is monitored, and the original has already left */
    bool retried;      /* Suricata has dropped it once, without running the rules */
    bool own;          /* a whole packet of the session itself, not a fragment or an ICMP error */
    bool is_foreign;   /* a fragment of neither TCP nor UDP */
    bool ordinary;     /* it may skip the home Suricata, as far as its own headers go */
    bool untrackable;  /* Suricata may learn from it what the TCP shadow state cannot */
};

struct home;

/* A QUEUED packet with no bytes, or NULL if the home has no room. The caller counts its arrival. */
struct held *held_new(struct home *home, struct session *session, uint32_t tag);

/* Gives it a buffer for its bytes. Returns false if the session has had its share of those. */
bool held_take_buffer(struct home *home, struct held *held);

void held_free(struct home *home, struct held *held);

/* Frees the record of a packet that still counts as held, as a follower of `first`. */
void held_follow(struct home *home, struct held *first, struct held *held);

/* The index finds a packet by its session and tag. */
void held_index(struct home *home, struct held *held);
struct held *held_find(struct home *home, const struct session *session, uint32_t tag);
struct held *held_unindex(struct home *home, const struct session *session, uint32_t tag);

/* Stops expecting the packet's bytes from its helper. */
void held_detach(struct home *home, struct held *held);

/* Counts the packet as dropped, and frees its bytes. */
void held_discard(struct home *home, struct held *held, enum cause cause);

#endif
