#include "world.h"

enum { BATCH = 256, LONGEST_BURST = 160, MOST_IN_FLIGHT = 340 };

uint32_t choose(struct world *world, uint32_t bound)
{
    uint32_t value = 0;
    for (uint32_t range = 1; range < bound && world->choices_left > 0; range <<= 8) {
        value = value << 8 | *world->choices++;
        world->choices_left--;
    }
    return value % bound;
}

uint8_t choose_server(struct world *world, uint32_t servers)
{
    if (!servers)
        return 0;
    for (uint32_t skip = choose(world, (uint32_t)__builtin_popcount(servers)); skip > 0; skip--)
        servers &= servers - 1;
    return (uint8_t)(1 + __builtin_ctz(servers));
}

static void work_everywhere(struct world *world, uint64_t pause)
{
    world->now += pause;
    EACH_MACHINE(machine, world) {
        machine_work(world, machine, INBOX, BATCH);
        machine_work(world, machine, PREFILTER, RING_FRAMES);
        machine_work(world, machine, HOME, RING_FRAMES);
        machine_work(world, machine, LINK, RING_FRAMES);
    }
    for (unsigned step = 0; step < APPLY_STEPS; step++)
        controller_step(world);
}

/* Frames and packets that running machines have yet to deal with. */
static uint32_t in_flight(struct world *world, bool counts_helpers)
{
    uint32_t count = 0;
    EACH_MACHINE(machine, world) {
        if (!machine_runs(machine))
            continue;
        const struct agent *agent = machine->agent;
        count += ring_count(&machine->inbox) + ring_count(&machine->link);
        count += agent->home.packets.used;
        count += counts_helpers ? agent->helper.stripes.packets.used : 0;
    }
    return count;
}

/* After a fault, helpers may keep packets until their lease ends. */
static void drain(struct world *world, bool waits_for_helpers)
{
    waits_for_helpers |= world->reliable;
    for (unsigned round = 0; round < 8 || in_flight(world, waits_for_helpers); round++) {
        CHECK(round < 4000); /* nothing is held for ever */
        bool hurries = round >= 7 && !world->is_active; /* all that is left waits for a timer */
        world->is_active = false;
        work_everywhere(world, hurries ? TICK / 2 : MILLISECOND);
    }
    world->drained_at = world->now;
    world->losses = 0;
}

static void reload(struct world *world, struct machine *machine)
{
    if (!machine->digest) /* loading outlasts the probes that were sent */
        machine_work(world, machine, HOME, RING_FRAMES);
    machine->digest = machine->digest ? 0 : FIRST_DIGEST + (choose(world, 8) == 7);
    agent_set_rules(machine->agent, machine->digest, prefilter_model(world, machine->digest));
    for (unsigned index = 0; index < FLOWS && machine->digest; index++) {
        struct flow_state *state = &machine->flows[index];
        state->latched[CLIENT] = state->latched[SERVER] = state->watched = false;
    }
}

/* Everything stands still, as when the lab's one machine is suspended. */
static void stall(struct world *world)
{
    uint64_t pause = choose(world, 256) * TICK / 2;
    if (world->reliable && world->now + pause > world->drained_at + LEASE / 4)
        drain(world, true); /* or helpers would give up what they hold */
    EACH_MACHINE(machine, world)
        machine_work(world, machine, LINK, RING_FRAMES);
    world->now += pause;
}

/* The hosts pause and all else runs, for long enough that a fence or a failover may follow. */
static void idle(struct world *world)
{
    for (uint32_t rounds = choose(world, 64); rounds > 0; rounds--)
        work_everywhere(world, TICK / 2);
}

static void disturb_harmlessly(struct world *world, struct machine *machine, unsigned index)
{
    uint32_t kind = choose(world, 3);
    if (kind == 0) {
        drain(world, false);
        hosts_open(world, index);
    } else if (kind == 1) {
        stall(world);
    } else if (machine_runs(machine)) {
        reload(world, machine);
    }
}

static void disturb(struct world *world, struct machine *machine, unsigned index)
{
    struct controller *controller = &world->controller;
    uint32_t kind = choose(world, 16);
    enum fault fault = choose(world, 2) ? FAULT_FREEZE : choose(world, FAULTS);
    if (kind < 2) {
        machine_fail(world, machine, fault);
    } else if (kind < 8) {
        uint8_t awaited = (uint8_t)(KIND_RECORDS + choose(world, KINDS - KIND_RECORDS));
        awaited = kind == 7 ? KIND_ORDER : awaited; /* the step at which most is at stake */
        world->trap = (struct trap){awaited, fault, choose(world, 3) == 2, choose(world, 2)};
    } else if (kind < 10) {
        controller->health[machine->server].drained = true;
    } else if (kind == 10) {
        hosts_open(world, index);
    } else if (kind == 11) {
        /* A former home counts on the fence to keep helpers from reporting to it much later. */
        for (unsigned rounds = 0; rounds < 8 || controller->step != APPLY_SIGNALS; rounds++) {
            work_everywhere(world, TICK);
            controller_step(world);
        }
        controller->is_absent = true;
    } else {
        idle(world);
    }
}

static void recover(struct world *world, struct machine *machine)
{
    machine_recover(world, machine);
    world->controller.health[machine->server].drained = false;
    world->controller.is_absent &= choose(world, 4) != 3;
}

/* The new home gets a head start, and then frozen helpers wake before they are fenced. */
static void race_new_home(struct world *world, unsigned index)
{
    for (uint32_t rounds = choose(world, 24); rounds > 0; rounds--) {
        for (uint32_t count = choose(world, 8); count > 0; count--)
            hosts_send(world, index);
        work_everywhere(world, MILLISECOND);
    }
    EACH_MACHINE(machine, world)
        if (machine->agent)
            machine_recover(world, machine);
}

static void step(struct world *world)
{
    struct machine *machine =
        &world->machines[1 + choose(world, SERVERS + world->has_second_worker)];
    unsigned index = choose(world, FLOWS);
    uint32_t kind = choose(world, 256);
    world->now += 100 * MICROSECOND;
    struct flow *flow = &world->flows[index];
    if (kind < 8 && (flow->reference.dropped || flow->reference.shadow.phase == PHASE_UNTRACKED)) {
        drain(world, false);
        hosts_open(world, index);
    } else if (kind < 48) {
        /* A chain of runs forms only while a burst spans several stripes. */
        bool is_long = flow->flags & SESSION_SPREAD && kind < 20;
        for (uint32_t count = choose(world, is_long ? LONGEST_BURST : 24); count > 0; count--)
            hosts_send(world, index);
    } else if (kind < 50) { /* the switch drops packets that already have their tags */
        flow->tag += 1 + (choose(world, 2 * STRIPE_PACKETS) >> choose(world, 8));
    } else if (kind < 52) {
        controller_deal_buckets(world);
    } else if (kind < 58) {
        bool is_auto = choose(world, world->agents_are_behind ? 2 : 12) == 1;
        world->controller.health[machine->server].spread = is_auto ? SPREAD_AUTO : SPREAD_ALWAYS;
        controller_send_roster(world, machine->server);
    } else if (kind < 70) {
        controller_step(world);
    } else if (kind < 72) {
        world->now += choose(world, 32) * MILLISECOND; /* so that homes ask and repeat too soon */
    } else if (kind < 247) {
        machine_work(world, machine, kind % PARTS, 1 + choose(world, 64));
    } else if (kind < 251) {
        recover(world, machine);
    } else if (kind < 253 && machine_runs(machine) && !machine->digest) {
        reload(world, machine);
    } else if (kind == 253) {
        disturb_harmlessly(world, machine, index);
    } else if (kind > 251 && !world->reliable) {
        disturb(world, machine, index);
    }
    if (world->just_moved)
        race_new_home(world, (unsigned)(world->just_moved - world->flows));
    world->just_moved = NULL;
    if (in_flight(world, world->reliable) > MOST_IN_FLIGHT ||
        (world->reliable && world->now > world->drained_at + LEASE / 4))
        drain(world, false);
}

static void open_world(struct world *world)
{
    world->now = SECOND;
    world->reliable = !world->hostile && choose(world, 2);
    world->has_second_worker = choose(world, 2);
    world->agents_are_behind = choose(world, 3) == 2;
    shadow_follow_series(7 + choose(world, 2));
    EACH_MACHINE(machine, world)
        machine_open(world, machine);
    controller_open(world);
    for (unsigned tick = 0; tick < 5; tick++)
        work_everywhere(world, TICK);
    world->controller.is_absent = false;
    world->mishap_odds = (uint32_t[]){0, 8, 32, 128}[choose(world, 4)];
    for (unsigned index = 0; index < FLOWS; index++) {
        struct flow *flow = &world->flows[index];
        flow->epoch = 0;
        flow->tag = 0U - choose(world, 256);
        flow->released_tag = flow->tag - 1;
        hosts_open(world, index);
    }
}

/* Dead machines stay dead, so this also shows that helpers free what a dead home left them. */
static void close_world(struct world *world)
{
    world->trap.kind = 0;
    drain(world, true);
    EACH_MACHINE(machine, world)
        if (machine->agent)
            machine_recover(world, machine);
    drain(world, true);

    struct counters before = world->totals->counters;
    EACH_MACHINE(machine, world) {
        if (!machine->agent)
            continue;
        const struct home *home = &machine->agent->home;
        CHECK(home->held == 0 && home->holding == 0 && home->buffers.used == 0);
        CHECK(machine->agent->helper.stripes.stripes.used == 0);
        CHECK(world->garbled || (home->sessions.used <= FLOWS && home->stripings.used <= FLOWS));
        machine_close(world, machine);
    }
    const struct counters *counters = &world->totals->counters;
    if (world->reliable) {
        CHECK(world->released == world->expected);
        CHECK(counters->released - before.released == world->released);
        CHECK(counters->offloaded - before.offloaded == world->offloaded);
        CHECK(counters->shed == before.shed);
        /* A home does not repeat a lost RECALL once the session is dropped. */
        CHECK(world->mishap_odds || counters->abandoned == before.abandoned);
    }
}

void world_run(const uint8_t *choices, size_t count, bool hostile, struct totals *totals)
{
    static struct world the_world;
    struct world *world = &the_world;
    memset(world, 0, offsetof(struct world, flows));
    world->choices = choices;
    world->choices_left = count;
    world->hostile = hostile;
    world->totals = totals;
    open_world(world);
    while (world->choices_left > 0)
        step(world);
    close_world(world);
}
