/* Agents in a world of models, all in memory: hosts, a switch and Suricatas. Each step is chosen
 * by bytes from a seed or from the fuzzer, and every release is checked against one Suricata. */
#ifndef WORLD_H
#define WORLD_H

#include <stdio.h>
#include <stdlib.h>

#include "agent.h"

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition);    \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

enum { SERVERS = 3, FLOWS = 4, MTU = 1500, FRAME_BYTES = 1600, RING_FRAMES = 4096, DEPTH = 6000 };
enum { FIRST_PORT = 1000 };

/* A payload starts with one of these, then the packet's number in its flow. */
enum content { PLAIN, ALERTS, IS_DROPPED, DROPS_FLOW, SETS_PIN, ENCRYPTED, CONTENTS };

struct frame {
    uint32_t length;
    uint8_t bytes[FRAME_BYTES];
};

struct ring {
    uint32_t oldest, flushed, next, capacity;
    struct frame *frames;
};

struct frame *ring_pop(struct ring *ring);

/* What a model Suricata knows of a flow. */
struct flow_state {
    struct tcp_shadow shadow;
    uint32_t bytes[2];
    bool latched[2];
    bool dropped;
    bool pinned;
    bool watched;
};

enum { REMEMBERED = 1 << 13 };

struct fate {
    struct tcp_shadow before; /* the TCP state of a Suricata that sees every packet */
    uint8_t content;
    bool in_head, must_go_home, passes, seen_at_home;
    uint64_t filtered_by; /* the digest of a filter that passed it */
    uint16_t sum;
};

struct flow {
    struct tuple tuple;
    uint16_t vlan, epoch, flags;
    uint8_t home;
    uint8_t former_homes; /* a bit for each server */
    uint32_t tag, released_tag;
    uint8_t scale[2];
    uint32_t next[2], acked[2], edge[2], clock; /* the hosts' TCP state */
    bool timestamps;
    uint32_t clear_packets; /* packets still to be sent before all its data is encrypted */
    bool exact; /* so far its home has got every packet, and kept its memory */
    struct flow_state reference;
    struct fate fates[REMEMBERED];
};

struct machine {
    struct agent *agent;
    struct drop_log *drop_log;
    struct ring link, inbox, home_feed, filter_feed;
    struct flow_state flows[FLOWS];
    uint64_t digest;
};

struct world {
    const uint8_t *choices;
    size_t choices_left;
    uint64_t now;
    bool hostile;  /* frames may be garbled; then only memory and accounts are checked */
    bool reliable; /* no faults: every packet that one Suricata passes must leave */
    bool garbled;
    struct machine machines[SERVERS + 1];
    struct flow flows[FLOWS];
    uint64_t expected, released;
    struct counters totals;
};

uint32_t choose(struct world *world, uint32_t bound);

void hosts_open(struct world *world, unsigned index);
void hosts_send(struct world *world, unsigned index);

void switch_dispatch(struct world *world, unsigned index, enum side from, const uint8_t *bytes,
                     size_t length);
void switch_take(struct world *world, uint8_t server, struct frame *frame);

/* Returns whether the packet passes. */
bool flow_inspect(struct flow_state *state, enum side from, const struct packet *packet,
                  enum content content);
bool home_passes(struct world *world, struct machine *machine, const struct frame *frame);
void home_drops_at_random(struct world *world, struct machine *machine, const struct frame *frame);
bool filter_passes(struct world *world, struct machine *machine, const struct frame *frame);
bool flow_is_pinnable(unsigned index);
bool flow_stays_home(unsigned index);

extern uint64_t world_spared; /* packets that neither a home nor a helper has judged */

/* Runs until the choices are spent, lets everything drain, and adds to `totals`. */
void world_run(const uint8_t *choices, size_t count, bool hostile, struct counters *totals);

#endif
