/* One server's agent, apart from its sockets and clock: frames and the time go in, and frames
 * come out through ring.h. */
#ifndef FANWALL_AGENT_H
#define FANWALL_AGENT_H

#include "capacity.h"
#include "cookies.h"
#include "helper.h"
#include "home.h"

struct agent_settings {
    struct ring *link;
    struct ring *challenges; /* receives the link's CHALLENGEs */
    struct ring *home_feed;
    struct drop_reader drops;
    uint32_t mtu; /* of the data ports */
    uint32_t buffers;
    struct workers workers;
    uint32_t boot; /* a random number that tells this run from earlier ones */
};

struct agent {
    struct server server;
    struct suricata suricata;
    struct home home;
    struct helper helper;
    struct capacity capacity;
    struct drop_reader drops;
    struct cookies cookies;
    struct ring *challenges;

    uint32_t boot;
    enum affinity affinity;
    bool has_rules;
    uint64_t ticked;
    uint64_t swept;
    uint64_t busy;    /* in this tick: the time with packets waiting, unread or for the prefilter */
    uint64_t counted; /* when that was last added to */
    unsigned slice;   /* packets that each role may prefilter after a batch */
    bool has_backlog; /* the last slice left packets waiting for the prefilter */
    uint64_t last_heartbeat;
    uint64_t reported_dropped; /* the drop count in the last heartbeat */
    bool reported_ready;
};

/* Returns NULL if the memory cannot be reserved. */
struct agent *agent_open(const struct agent_settings *settings, uint64_t now);
void agent_close(struct agent *agent);

/* Call this before each batch of the agent_from_ functions. */
static inline void agent_set_time(struct agent *agent, uint64_t now)
{
    agent->server.now = now;
}

/* Tells for how long packets have been waiting for the agent, which shows its load. */
void agent_count_wait(struct agent *agent, uint64_t wait);

void agent_from_switch(struct agent *agent, const uint8_t *frame, size_t length);
void agent_from_home(struct agent *agent, const uint8_t *frame, size_t length);

/* Takes a packet that a `reject` rule made. Call it before the offending packet's answer. */
void agent_from_reject(struct agent *agent, const uint8_t *frame, size_t length);

/* Runs the prefilter on a slice of the packets that wait for it, and returns whether any did. Call
 * it after each batch. A slice is short, so that messages and other sessions do not wait long. */
bool agent_prefilter(struct agent *agent);

/* Tells how long that slice took, which sets the size of the next. */
void agent_pace_prefilter(struct agent *agent, uint64_t took);

/* Ends a batch: does what is due, flushes the rings, and returns when it must next be called. */
uint64_t agent_end_batch(struct agent *agent);

/* Whether frames that do not ring the doorbell (see link_filter.h) can wait until that call. */
bool agent_can_defer(const struct agent *agent);

/* Takes over the prefilter of rules with a new digest. With NULL, as in a reload, the digest is 0:
 * every packet goes to Suricata, and the agent helps no other server. */
void agent_set_rules(struct agent *agent, uint64_t digest, struct prefilter *prefilter);

/* Takes them over. With NULL, every packet that names a profile is dropped. */
void agent_set_profiles(struct agent *agent, struct profiles *profiles);

void agent_forget_home(struct agent *agent);

/* Sends a last "not ready" heartbeat, so that the controller need not wait for a timeout. */
void agent_announce_exit(struct agent *agent);

bool agent_is_ready(const struct agent *agent);

#endif
