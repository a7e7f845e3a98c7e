#include "world.h"

enum { HOME_RING = 512, FIRST_DIGEST = 0xd1, FEW_BUFFERS = 256, MANY_BUFFERS = 4096 };

uint32_t choose(struct world *world, uint32_t bound)
{
    uint32_t value = 0;
    for (uint32_t range = 1; range < bound && world->choices_left > 0; range <<= 8) {
        value = value << 8 | *world->choices++;
        world->choices_left--;
    }
    return value % bound;
}

static void check_accounts(const struct agent *agent)
{
    const struct counters *counters = &agent->server.counters;
    CHECK(counters->received ==
          counters->released + counters->dropped + counters->shed + agent->home.held);
    uint64_t explained = 0;
    for (unsigned cause = CAUSE_NONE + 1; cause < CAUSES; cause++)
        explained += counters->causes[cause];
    CHECK(explained == counters->dropped + counters->shed);
}

static void settle(struct world *world, uint8_t server)
{
    struct machine *machine = &world->machines[server];
    agent_end_batch(machine->agent);
    check_accounts(machine->agent);
    for (struct frame *frame = NULL; (frame = ring_pop(&machine->link));)
        switch_take(world, server, frame);
}

enum part { INBOX, HOME, FILTER, PARTS };

static void work(struct world *world, uint8_t server, enum part part, uint32_t frames)
{
    struct machine *machine = &world->machines[server];
    struct ring *rings[] = {&machine->inbox, &machine->home_feed, &machine->filter_feed};
    agent_set_time(machine->agent, world->now);
    for (const struct frame *next = NULL; frames-- > 0 && (next = ring_pop(rings[part]));) {
        struct frame frame = *next;
        /* Copy the frame to a block of its exact size, so that ASan sees a read past its end. */
        uint8_t *bytes = memcpy(malloc(frame.length + !frame.length), frame.bytes, frame.length);
        if (part == INBOX)
            agent_from_switch(machine->agent, bytes, frame.length);
        if (part == FILTER && filter_passes(world, machine, &frame))
            agent_from_filter(machine->agent, bytes, frame.length);
        if (part == HOME && world->hostile && choose(world, 64) == 63) {
            world->garbled = true;
            agent_from_reject(machine->agent, bytes, choose(world, frame.length + 1));
        }
        if (part == HOME && world->hostile && choose(world, 64) == 63)
            home_drops_at_random(world, machine, &frame);
        else if (part == HOME && home_passes(world, machine, &frame))
            agent_from_home(machine->agent, bytes, frame.length);
        free(bytes);
    }
    settle(world, server);
}

static void work_everywhere(struct world *world, uint64_t pause)
{
    world->now += pause;
    for (uint8_t server = 1; server <= SERVERS; server++)
        for (unsigned part = INBOX; part < PARTS; part++)
            work(world, server, part, RING_FRAMES);
}

static bool is_quiet(const struct world *world)
{
    for (unsigned server = 1; server <= SERVERS; server++) {
        const struct machine *machine = &world->machines[server];
        if (machine->agent->home.buffers.used || machine->inbox.next != machine->inbox.oldest)
            return false;
    }
    return true;
}

static void drain(struct world *world)
{
    for (unsigned round = 0; round < 8 || !is_quiet(world); round++) {
        CHECK(round < 4000); /* nothing is held for ever */
        work_everywhere(world, round % 8 == 7 ? TICK : MILLISECOND);
    }
}

static void reload(struct world *world, uint8_t server)
{
    struct machine *machine = &world->machines[server];
    if (!machine->digest)
        work(world, server, HOME, RING_FRAMES); /* loading outlasts the probes that were sent */
    machine->digest = machine->digest ? 0 : FIRST_DIGEST + (choose(world, 8) == 7);
    agent_set_rules(machine->agent, machine->digest);
    for (unsigned index = 0; index < FLOWS && machine->digest; index++) {
        struct flow_state *state = &machine->flows[index];
        state->latched[CLIENT] = state->latched[SERVER] = state->watched = false;
    }
}

static void crash_home(struct world *world, uint8_t server)
{
    struct machine *machine = &world->machines[server];
    machine->home_feed.oldest = machine->home_feed.flushed = machine->home_feed.next;
    memset(machine->flows, 0, sizeof machine->flows);
    agent_forget_home(machine->agent);
    for (unsigned index = 0; index < FLOWS; index++)
        world->flows[index].exact &= world->flows[index].home != server;
}

static void move(struct world *world, struct flow *flow, uint8_t server)
{
    /* Two failovers take longer than a server keeps the packets of its first stay. */
    if (flow->former_homes & 1U << server)
        drain(world);
    flow->former_homes |= 1U << flow->home;
    flow->exact &= flow->home == server;
    flow->home = server;
}

static void send_roster(struct world *world, uint8_t server, enum spread spread)
{
    uint8_t roster[SHORTEST_FRAME] = {0};
    set_shim_ether_type(roster + SHIM_AT, TYPE_SHIM);
    set_shim_kind(roster + SHIM_AT, KIND_ROSTER);
    set_shim_home(roster + SHIM_AT, server);
    set_roster_helpers(roster + MESSAGE_AT, SERVERS);
    set_roster_spread(roster + MESSAGE_AT, spread);
    bool gives_up = world->hostile && choose(world, 16) == 15;
    world->garbled |= gives_up;
    set_roster_term(roster + MESSAGE_AT, world->machines[server].agent->server.term + gives_up);
    agent_from_switch(world->machines[server].agent, roster, sizeof roster);
}

static void disturb(struct world *world, uint8_t server, unsigned index)
{
    struct machine *machine = &world->machines[server];
    switch (choose(world, world->reliable ? 4 : 8)) {
    case 0:
        drain(world);
        hosts_open(world, index);
        break;
    case 1:
        reload(world, server);
        break;
    case 2:
        machine->filter_feed.oldest = machine->filter_feed.flushed = machine->filter_feed.next;
        agent_forget_filter(machine->agent);
        break;
    case 3:
        world->now += choose(world, 256) * TICK / 2;
        break;
    case 4:
        crash_home(world, server);
        break;
    case 5:
        hosts_open(world, index);
        break;
    default:
        move(world, &world->flows[index], server);
    }
}

static void step(struct world *world)
{
    uint8_t server = (uint8_t)(1 + choose(world, SERVERS));
    unsigned index = choose(world, FLOWS);
    uint32_t kind = choose(world, 256);
    world->now += 100 * MICROSECOND;
    const struct flow_state *reference = &world->flows[index].reference;
    if (kind < 8 && (reference->dropped || reference->shadow.phase == PHASE_UNTRACKED)) {
        drain(world);
        hosts_open(world, index);
    } else if (kind < 64) {
        for (uint32_t count = choose(world, 24); count > 0; count--)
            hosts_send(world, index);
    } else if (kind < 76) {
        send_roster(world, server, kind == 64 ? SPREAD_AUTO : SPREAD_ALWAYS);
    } else if (kind < 253) {
        work(world, server, kind % PARTS, 1 + choose(world, 64));
    } else if (kind == 253 && !world->machines[server].digest) {
        reload(world, server);
    } else if (kind > 253) {
        disturb(world, server, index);
    }

    for (server = 1; server <= SERVERS; server++) {
        const struct machine *machine = &world->machines[server];
        uint64_t shed = machine->agent->server.counters.shed;
        for (index = 0; index < FLOWS; index++)
            world->flows[index].exact &= !shed || world->flows[index].home != server;
        if (machine->agent->home.held + machine->inbox.next - machine->inbox.oldest > 400)
            drain(world);
    }
}

static void open_machine(struct world *world, uint8_t server)
{
    static struct frame frames[SERVERS + 1][4][RING_FRAMES];
    struct machine *machine = &world->machines[server];
    machine->link = (struct ring){.frames = frames[server][0], .capacity = RING_FRAMES};
    machine->inbox = (struct ring){.frames = frames[server][1], .capacity = RING_FRAMES};
    machine->home_feed = (struct ring){.frames = frames[server][2], .capacity = HOME_RING};
    machine->filter_feed = (struct ring){.frames = frames[server][3], .capacity = RING_FRAMES};
    struct agent_settings settings = {
        .link = &machine->link,
        .home_feed = &machine->home_feed,
        .filter_feed = &machine->filter_feed,
        .drops = {.log = machine->drop_log = calloc(1, sizeof(struct drop_log)), .pipe = -1},
        .mtu = MTU,
        .boot = 0U - server * 100U, /* the serial numbers soon wrap */
        .buffers = world->hostile ? FEW_BUFFERS : MANY_BUFFERS,
    };
    machine->agent = agent_open(&settings, world->now);
    CHECK(machine->agent);
    memcpy(machine->agent->server.secret, "a secret of 14", SECRET_BYTES);
    machine->digest = FIRST_DIGEST;
    agent_set_rules(machine->agent, machine->digest);
    send_roster(world, server, SPREAD_ALWAYS);
}

static void close_machine(struct machine *machine, struct counters *totals)
{
    const struct counters *counters = &machine->agent->server.counters;
    totals->released += counters->released;
    totals->dropped += counters->dropped;
    totals->spread += counters->spread;
    totals->adopted += counters->adopted;
    totals->suspect += counters->suspect;
    totals->late += counters->late;
    agent_close(machine->agent);
    free(machine->drop_log);
}

void world_run(const uint8_t *choices, size_t count, bool hostile, struct counters *totals)
{
    static struct world the_world;
    struct world *world = &the_world;
    memset(world, 0, offsetof(struct world, flows));
    world->choices = choices;
    world->choices_left = count;
    world->now = SECOND;
    world->hostile = hostile;
    world->reliable = !hostile && choose(world, 2);
    shadow_follow_series(7 + choose(world, 2));
    world->expected = world->released = 0;
    for (uint8_t server = 1; server <= SERVERS; server++)
        open_machine(world, server);
    for (unsigned tick = 0; tick < 3; tick++)
        work_everywhere(world, TICK);
    for (unsigned index = 0; index < FLOWS; index++) {
        struct flow *flow = &world->flows[index];
        flow->epoch = 0;
        flow->tag = 0U - choose(world, 256);
        flow->released_tag = flow->tag - 1;
        hosts_open(world, index);
    }

    while (world->choices_left > 0)
        step(world);
    drain(world);
    CHECK(!world->reliable || world->released == world->expected);
    for (uint8_t server = 1; server <= SERVERS; server++) {
        CHECK(world->garbled || world->machines[server].agent->home.sessions.used <= FLOWS);
        close_machine(&world->machines[server], totals);
    }
}
