/* One server's agent, apart from its sockets and clock: frames and the time go in, and frames
 * come out through ring.h. */
#ifndef FANWALL_AGENT_H
#define FANWALL_AGENT_H

#include "capacity.h"
#include "helper.h"
#include "home.h"

struct agent_settings {
    struct ring *link;
    struct ring *home_feed;
    struct ring *filter_feed;
    struct drop_reader drops;
    uint32_t mtu; /* of the traffic */
    uint32_t buffers;
    struct tunnel_ports tunnels;
    struct workers workers;
    uint32_t boot; /* unlike that of any earlier run */
};

struct agent {
    struct server server;
    struct suricata suricata; /* the home Suricata */
    struct suricata filter;
    struct home home;
    struct helper helper;
    struct capacity capacity;
    struct drop_reader drops;

    uint32_t boot;
    enum affinity affinity;
    bool has_rules;
    uint64_t ticked;
    uint64_t swept;
    uint64_t beaten;           /* when the last heartbeat left */
    uint64_t reported_dropped; /* in it */
    bool reported_ready;
};

/* NULL if the memory cannot be reserved. */
struct agent *agent_open(const struct agent_settings *settings, uint64_t now);
void agent_close(struct agent *agent);

/* Comes before each batch of calls below. */
static inline void agent_set_time(struct agent *agent, uint64_t now)
{
    agent->server.now = now;
}

void agent_from_switch(struct agent *agent, const uint8_t *frame, size_t length);
void agent_from_home(struct agent *agent, const uint8_t *frame, size_t length);
void agent_from_filter(struct agent *agent, const uint8_t *frame, size_t length);

/* What the home Suricata sends for a `reject` rule. It must come before the answer to its cause. */
void agent_from_reject(struct agent *agent, const uint8_t *frame, size_t length);

/* Ends a batch: does what is due, flushes the rings, and returns when it must next be called. */
uint64_t agent_settle(struct agent *agent);

/* With a digest of 0, as during a reload, it inspects everything at home and helps nobody. */
void agent_set_rules(struct agent *agent, uint64_t digest);

void agent_forget_home(struct agent *agent);
void agent_forget_filter(struct agent *agent);

/* Tells the controller that the server is no longer ready, so that it need not wait for silence. */
void agent_resign(struct agent *agent);

bool agent_is_ready(const struct agent *agent);

#endif
