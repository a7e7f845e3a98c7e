/* The process around each agent, as in main.c, and the ways in which it fails. */
#include <sys/mman.h>
#include <unistd.h>

#include "world.h"

enum { HOME_RING = 512, FEW_BUFFERS = 256, MANY_BUFFERS = 2048 };

/* The memory in which the last server's two workers share their heartbeats. */
static struct workers join_workers(uint32_t index, bool afresh)
{
    static struct workers workers = {.others = 1};
    static int file;
    static off_t bytes;
    if (!workers.heartbeats) {
        struct drop_log *unused = NULL;
        file = memfd_create("workers", 0);
        CHECK(workers_join(&workers, file, &unused) == 0);
        bytes = lseek(file, 0, SEEK_END);
    }
    CHECK(!afresh || (ftruncate(file, 0) == 0 && ftruncate(file, bytes) == 0));
    workers.index = index;
    return workers;
}

void machine_open(struct world *world, struct machine *machine)
{
    static struct frame frames[SECOND_WORKER + 1][LINK + 1][RING_FRAMES];
    uint32_t number = (uint32_t)(machine - world->machines);
    *machine = (struct machine){
        .link = {.frames = frames[number][LINK], .capacity = RING_FRAMES},
        .inbox = {.frames = frames[number][INBOX], .capacity = RING_FRAMES},
        .home_feed = {.frames = frames[number][HOME], .capacity = HOME_RING},
        .drop_log = calloc(1, sizeof(struct drop_log)),
        .digest = FIRST_DIGEST,
        .server = (uint8_t)smaller(number, SERVERS),
    };
    struct agent_settings settings = {
        .link = &machine->link,
        .challenges = &machine->link,
        .home_feed = &machine->home_feed,
        .drops = {.log = machine->drop_log, .pipe = -1},
        .mtu = MTU,
        .boot = 0U - number * 100U, /* the serial numbers soon wrap */
        .buffers = world->hostile ? FEW_BUFFERS : MANY_BUFFERS,
    };
    if (world->has_second_worker && machine->server == SERVERS)
        settings.workers = join_workers(number - SERVERS, number == SERVERS);
    machine->agent = agent_open(&settings, world->now);
    CHECK(machine->agent);
    memcpy(machine->agent->server.secret, SECRET, SECRET_BYTES);
    agent_set_rules(machine->agent, machine->digest, prefilter_model(world, machine->digest));
}

void machine_close(struct world *world, struct machine *machine)
{
    const uint64_t *counters = (const uint64_t *)&machine->agent->server.counters;
    uint64_t *totals = (uint64_t *)&world->totals->counters;
    for (size_t i = 0; i < sizeof(struct counters) / sizeof *counters; i++)
        totals[i] += counters[i];
    agent_close(machine->agent);
    free(machine->drop_log);
    machine->agent = NULL;
}

static void doubt_sessions(struct world *world, const struct machine *machine)
{
    for (unsigned index = 0; index < FLOWS; index++)
        world->flows[index].exact &= world->flows[index].home != machine->server;
}

static void check_accounts(struct world *world, struct machine *machine)
{
    const struct agent *agent = machine->agent;
    const struct counters *counters = &agent->server.counters;
    CHECK(counters->received ==
          counters->released + counters->dropped + counters->shed + agent->home.held);
    uint64_t explained = 0;
    for (unsigned cause = CAUSE_NONE + 1; cause < CAUSES; cause++)
        explained += counters->causes[cause];
    CHECK(explained == counters->dropped + counters->shed);

    for (unsigned index = 0; index < FLOWS; index++)
        world->totals->dense +=
            agent->home.slots[index] && home_finds_dense(&agent->home, agent->home.slots[index]);
    bool has_given_up = agent->home.given_up_at == agent->server.now;
    world->totals->give_ups += has_given_up;
    if (counters->shed != machine->shed || agent->home.given_up)
        doubt_sessions(world, machine);
    if (counters->abandoned != machine->abandoned)
        switch_doubt_stripes(world);
    machine->shed = counters->shed;
    machine->abandoned = counters->abandoned;
}

static void cross_link(struct world *world, struct machine *machine, uint32_t frames)
{
    for (const struct frame *frame = NULL; frames-- > 0 && (frame = ring_pop(&machine->link));) {
        switch_take(world, machine, frame);
        machine->overdue -= machine->overdue > 0;
    }
}

/* The supervisor ends and starts all of a server's workers together. */
static void kill_server(struct world *world, uint8_t server)
{
    bool announces = choose(world, 2);
    EACH_MACHINE(machine, world) {
        if (machine->server != server)
            continue;
        if (announces && !machine->is_frozen)
            agent_announce_exit(machine->agent);
        cross_link(world, machine, RING_FRAMES);
        doubt_sessions(world, machine);
        machine_close(world, machine);
    }
    switch_doubt_stripes(world);
}

void machine_fail(struct world *world, struct machine *machine, enum fault fault)
{
    if (!machine_runs(machine))
        return;
    if (fault == FAULT_FREEZE) {
        machine->is_frozen = true;
        machine->frozen_at = world->now;
    } else if (fault == FAULT_DEATH) {
        kill_server(world, machine->server);
    } else {
        ring_empty(&machine->home_feed);
        memset(machine->flows, 0, sizeof machine->flows);
        agent_forget_home(machine->agent);
        doubt_sessions(world, machine);
    }
}

void machine_recover(struct world *world, struct machine *machine)
{
    uint8_t server = machine->server;
    if (!machine->agent) {
        EACH_MACHINE(each, world)
            if (each->server == server)
                machine_open(world, each);
    } else if (machine->is_frozen) {
        machine->is_frozen = false;
        if (world->now > machine->frozen_at + LEASE)
            machine->overdue = ring_count(&machine->link);
    }
}

static struct merge *merge_of(struct machine *machine, const struct frame *frame)
{
    struct session *session = machine->agent->home.slots[shim_slot(frame->bytes + SHIM_AT) % FLOWS];
    return session && session->striping ? &session->striping->merge : NULL;
}

static void read_inbox(struct world *world, struct machine *machine, const struct frame *frame,
                       const uint8_t *bytes)
{
    const uint8_t *shim = frame->bytes + SHIM_AT;
    const struct merge *merge = merge_of(machine, frame);
    bool was_asking = merge && merge->state == MERGE_ASKING;
    uint32_t expected = merge ? merge->expected : 0;
    if (!machine->agent->server.id && shim_kind(shim) != KIND_ROSTER)
        world->flows[shim_slot(shim) % FLOWS].exact = false; /* the agent ignores the frame */
    if (world->agents_are_behind)
        agent_count_wait(machine->agent, TICK);
    agent_from_switch(machine->agent, bytes, frame->length);
    merge = merge_of(machine, frame);
    if (merge) {
        world->totals->merge_states[merge->state]++;
        /* SKIPPING ends within the call. An ANSWER brings no packet, so progress is a skip. */
        world->totals->merge_states[MERGE_SKIPPING] +=
            was_asking && shim_kind(shim) == KIND_ANSWER && merge->expected != expected;
    }

    struct trap trap = world->trap;
    if (!trap.kind || trap.kind != shim_kind(shim))
        return;
    world->trap.kind = 0;
    world->totals->trapped[trap.kind]++;
    struct machine *sender = &world->machines[shim_helper(shim) % (SERVERS + 1)];
    machine_fail(world, trap.hits_sender ? sender : machine, trap.fault);
    if (trap.moves_session) {
        world->just_moved = &world->flows[shim_slot(shim) % FLOWS];
        controller_drain(world, world->just_moved->home);
    }
}

static void run_home_suricata(struct world *world, struct machine *machine,
                              const struct frame *frame, const uint8_t *bytes)
{
    if (world->hostile && choose(world, 64) == 63) {
        world->garbled = true;
        agent_from_reject(machine->agent, bytes, choose(world, frame->length + 1));
    }
    if (world->hostile && choose(world, 64) == 63)
        home_drops_at_random(world, machine, frame);
    else if (home_passes(world, machine, frame))
        agent_from_home(machine->agent, bytes, frame->length);
}

static void read_frames(struct world *world, struct machine *machine, enum part part,
                        uint32_t frames)
{
    struct ring *ring = part == INBOX ? &machine->inbox : &machine->home_feed;
    for (const struct frame *next = NULL; frames-- > 0 && (next = ring_pop(ring));) {
        struct frame frame = *next;
        /* Copy the frame to a block of its exact size, so that ASan sees a read past its end. */
        uint8_t *bytes = memcpy(malloc(frame.length + !frame.length), frame.bytes, frame.length);
        if (part == INBOX)
            read_inbox(world, machine, &frame, bytes);
        else
            run_home_suricata(world, machine, &frame, bytes);
        free(bytes);
        if (!machine_runs(machine))
            break; /* what it meant to send stays in its ring */
        if (ring_count(&machine->link) > RING_FRAMES / 2) { /* as the real ring does when full */
            ring_flush(&machine->link);
            cross_link(world, machine, RING_FRAMES);
        }
    }
}

static void run_prefilter(struct machine *machine, uint32_t packets)
{
    uint32_t slices = 1 + packets / STRIPE_PACKETS / 4;
    while (slices-- > 0 && agent_prefilter(machine->agent))
        continue;
}

void machine_work(struct world *world, struct machine *machine, enum part part, uint32_t frames)
{
    if (machine->agent && (part == LINK || ring_count(&machine->link) > RING_FRAMES / 4))
        cross_link(world, machine, part == LINK ? frames : RING_FRAMES);
    if (!machine_runs(machine) || part == LINK)
        return;
    agent_set_time(machine->agent, world->now);
    /* A real agent prefilters after every batch. Here it may wait, as behind a backlog. */
    if (part == PREFILTER)
        run_prefilter(machine, frames);
    else
        read_frames(world, machine, part, frames);
    if (machine_runs(machine))
        agent_end_batch(machine->agent);
    if (machine->agent)
        check_accounts(world, machine);
}
