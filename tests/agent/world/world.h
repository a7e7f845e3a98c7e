/* Agents in a world of models, all in memory: hosts, a switch, a controller, Suricatas and
 * prefilters. Each step is chosen by bytes from a seed or from the fuzzer, and every release is
 * checked against one Suricata. */
#ifndef WORLD_H
#define WORLD_H

#include <stdio.h>
#include <stdlib.h>

#include "agent.h"

enum { FIRST_DIGEST = 0xd1 };

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            (void)fprintf(stderr, "%s:%d: %s does not hold\n", __FILE__, __LINE__, #condition);    \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

enum { SERVERS = 3, FLOWS = 4, MTU = 1500, FRAME_BYTES = 1600, RING_FRAMES = 4096, DEPTH = 6000 };
enum { FIRST_PORT = 1000, BUCKETS = 8, KINDS = KIND_ASK + 1, MERGE_STATES = MERGE_SKIPPING + 1 };

/* A machine is one agent with its Suricata. Machines 1 to SERVERS are the servers with those ids.
 * In some runs the last server has a second worker, which is one more machine. */
enum { SECOND_WORKER = SERVERS + 1 };

#define SECRET "a secret of 14"

#define EACH_MACHINE(each, world)                                                                  \
    for (struct machine *(each) = &(world)->machines[1];                                           \
         (each) <= &(world)->machines[SERVERS + (world)->has_second_worker]; (each)++)

/* A payload starts with one of these, then the packet's number in its flow. */
enum content { PLAIN, ALERTS, IS_DROPPED, DROPS_FLOW, SETS_PIN, ENCRYPTED, CONTENTS };
enum { SHORTEST_PAYLOAD = 1 + sizeof(uint32_t) };

struct frame {
    uint32_t length;
    uint8_t bytes[FRAME_BYTES];
};

struct ring {
    uint32_t oldest, flushed, next, capacity;
    struct frame *frames;
};

struct frame *ring_pop(struct ring *ring);

static inline uint32_t ring_count(const struct ring *ring)
{
    return ring->next - ring->oldest;
}

static inline void ring_empty(struct ring *ring)
{
    ring->oldest = ring->flushed = ring->next;
}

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

/* What should become of a packet, and what has so far. */
struct destiny {
    struct tcp_shadow before; /* the TCP state of a Suricata that sees every packet */
    uint8_t content, from;
    bool in_head, must_go_home, passes, seen_at_home, has_left;
    uint64_t filtered_by; /* the digest of a prefilter that cleared it */
    uint16_t sum;
};

struct flow {
    struct tuple tuple;
    uint16_t vlan, epoch, flags;
    uint8_t home; /* 0 while no server is live */
    uint32_t tag, released_tag;
    uint8_t scale[2];
    uint32_t next[2], acked[2], edge[2], clock; /* the hosts' TCP state */
    bool timestamps;
    bool is_suspicious;     /* half of its data raises an alert */
    uint32_t clear_packets; /* packets still to be sent before all its data is encrypted */
    bool exact; /* so far its home has got every packet, and kept its memory */
    struct flow_state reference;
    struct destiny fates[REMEMBERED];
};

enum part { INBOX, HOME, LINK, PREFILTER, PARTS };

struct machine {
    struct agent *agent; /* NULL while it is dead */
    struct drop_log *drop_log;
    struct ring link, inbox, home_feed;
    struct flow_state flows[FLOWS];
    uint64_t digest;
    uint8_t server;
    bool is_frozen;
    uint64_t frozen_at;
    uint32_t overdue; /* frames on its link that have outlasted their lease there */
    uint64_t shed, abandoned; /* its counters, when they were last looked at */
};

/* The switch's entries. The sets have a server_bit for each server whose kinds it accepts. */
struct tables {
    uint32_t homes, helpers;
    uint8_t buckets[BUCKETS];
};

/* What the controller knows of a server, as Health in servers.py. */
struct health {
    uint8_t heartbeat[HEARTBEAT_BYTES];
    unsigned silence; /* in rounds */
    bool live, trusted;
    bool drained; /* its sessions must move */
    uint8_t term, helper_term;
    enum spread spread;
};

/* Servers.apply in servers.py waits for the switch between these steps, and all else goes on. */
enum apply_step { APPLY_SIGNALS, APPLY_HOMES, APPLY_HELPERS, APPLY_HELPER_TERMS, APPLY_STEPS };

struct controller {
    bool is_absent;
    struct health health[SERVERS + 1];
    enum apply_step step;
    uint32_t keeping; /* the servers that may be homes */
    uint32_t fenced;  /* by the steps under way */
    bool buckets_are_due;
    uint64_t counted, announced;
};

enum fault { FAULT_FREEZE, FAULT_DEATH, FAULT_HOME_CRASH, FAULTS };

/* A fault that waits until some machine has just read a frame of this kind. */
struct trap {
    uint8_t kind; /* 0 for none */
    enum fault fault;
    bool hits_sender;   /* and not the reader */
    bool moves_session; /* the frame's session goes to another home at the same moment */
};

/* How often each course of events was taken, in all runs. */
struct totals {
    struct counters counters;
    uint64_t spared;     /* packets that neither Suricata nor a prefilter has judged */
    uint64_t unfiltered; /* of those, the ones that a helper held */
    uint64_t cleared_at_home, dense;
    uint64_t fences, moves, give_ups, second_worker_releases;
    uint64_t sent[KINDS], lost[KINDS], doubled[KINDS], trapped[KINDS];
    uint64_t merge_states[MERGE_STATES];
};

struct world {
    const uint8_t *choices;
    size_t choices_left;
    uint64_t now;
    uint64_t drained_at;
    bool hostile;  /* frames may be garbled; then only memory and accounts are checked */
    bool reliable; /* no fault loses a packet, so all that one Suricata passes must leave */
    bool garbled;
    bool has_second_worker;
    bool agents_are_behind;
    bool is_active;       /* a frame about some session has lately reached the switch */
    uint32_t mishap_odds; /* one frame in so many is lost, and one doubled; 0 for none */
    uint32_t losses;      /* since the world was last drained */
    struct trap trap;
    struct flow *just_moved; /* by a trap */
    struct tables tables;
    struct controller controller;
    struct machine machines[SECOND_WORKER + 1];
    uint64_t expected, released, offloaded;
    struct totals *totals;
    struct flow flows[FLOWS];
};

uint32_t choose(struct world *world, uint32_t bound);

/* One of a set of servers, or 0 if it is empty. */
uint8_t choose_server(struct world *world, uint32_t servers);

void hosts_open(struct world *world, unsigned index);
void hosts_send(struct world *world, unsigned index);

void switch_dispatch(struct world *world, unsigned index, enum side from, const uint8_t *bytes,
                     size_t length);
void switch_take(struct world *world, struct machine *sender, const struct frame *frame);
void switch_relay(struct world *world, const uint8_t *frame, size_t length);

/* Packets that a helper held may be gone, so no flow that helpers carry is exact any more. */
void switch_doubt_stripes(struct world *world);

void controller_open(struct world *world);
void controller_take_heartbeat(struct world *world, uint8_t server, const uint8_t *body);
void controller_send_roster(struct world *world, uint8_t server);
void controller_deal_buckets(struct world *world);
void controller_step(struct world *world);

/* Moves a server's sessions at once, if there is a controller and another server. */
void controller_drain(struct world *world, uint8_t server);

void machine_open(struct world *world, struct machine *machine);
void machine_close(struct world *world, struct machine *machine);
void machine_work(struct world *world, struct machine *machine, enum part part, uint32_t frames);
void machine_fail(struct world *world, struct machine *machine, enum fault fault);

/* Wakes it if it is frozen, and starts a new agent if it is dead. */
void machine_recover(struct world *world, struct machine *machine);

static inline bool machine_runs(const struct machine *machine)
{
    return machine->agent && !machine->is_frozen;
}

/* Returns whether the packet passes. */
bool flow_inspect(struct flow_state *state, enum side from, const struct packet *packet,
                  enum content content);
bool home_passes(struct world *world, struct machine *machine, const struct frame *frame);
void home_drops_at_random(struct world *world, struct machine *machine, const struct frame *frame);

/* NULL for a digest of 0. */
struct prefilter *prefilter_model(struct world *world, uint64_t digest);
bool flow_is_pinnable(unsigned index);
bool flow_stays_home(unsigned index);

/* Runs until the choices are spent, lets everything drain, and adds to `totals`. */
void world_run(const uint8_t *choices, size_t count, bool hostile, struct totals *totals);

#endif
