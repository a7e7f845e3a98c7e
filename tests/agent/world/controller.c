/* A model of the controller's servers.py and liveness.py. */
#include "world.h"

enum { STALL_ROUNDS = 4, DEATH_ROUNDS = 10, ALL_SERVERS = (1 << SERVERS) - 1 };

#define EACH_SERVER(server) for (uint8_t(server) = 1; (server) <= SERVERS; (server)++)

static bool is_current(const struct health *health)
{
    return heartbeat_term(health->heartbeat) == health->term;
}

static bool deserves_trust(const struct health *health, uint8_t server)
{
    return health->silence <= STALL_ROUNDS && heartbeat_server(health->heartbeat) == server &&
           heartbeat_helper_term(health->heartbeat) == health->helper_term &&
           !heartbeat_stalled(health->heartbeat);
}

static uint32_t trusted_servers(const struct controller *controller)
{
    uint32_t trusted = 0;
    EACH_SERVER(server)
        trusted |= controller->health[server].trusted ? server_bit(server) : 0;
    return trusted;
}

static void send_roster(struct world *world, uint8_t server)
{
    struct health *health = &world->controller.health[server];
    uint8_t frame[SHORTEST_FRAME] = {0};
    uint8_t *roster = frame + MESSAGE_AT;
    bool jumps = world->hostile && choose(world, 16) == 15;
    world->garbled |= jumps;
    health->term += jumps;
    set_shim_ether_type(frame + SHIM_AT, TYPE_SHIM);
    set_shim_kind(frame + SHIM_AT, KIND_ROSTER);
    set_shim_home(frame + SHIM_AT, server);
    set_roster_helpers(roster, SERVERS);
    set_roster_spread(roster, health->spread);
    set_roster_term(roster, health->term);
    set_roster_helper_term(roster, health->helper_term);
    set_roster_trusted(roster, trusted_servers(&world->controller));
    switch_relay(world, frame, sizeof frame);
}

void controller_send_roster(struct world *world, uint8_t server)
{
    if (!world->controller.is_absent)
        send_roster(world, server);
}

static void send_rosters(struct world *world)
{
    EACH_SERVER(server)
        send_roster(world, server);
}

void controller_deal_buckets(struct world *world)
{
    const struct controller *controller = &world->controller;
    for (unsigned bucket = 0; bucket < BUCKETS && !controller->is_absent; bucket++)
        world->tables.buckets[bucket] =
            choose_server(world, controller->keeping & trusted_servers(controller));
}

void controller_open(struct world *world)
{
    struct controller *controller = &world->controller;
    controller->keeping = world->tables.homes = world->tables.helpers = ALL_SERVERS;
    EACH_SERVER(server) {
        controller->health[server] =
            (struct health){.live = true, .trusted = true, .spread = SPREAD_ALWAYS};
        set_heartbeat_server(controller->health[server].heartbeat, server);
    }
    send_rosters(world);
    controller_deal_buckets(world);
    controller->is_absent = true; /* until the Suricatas are up */
}

/* In a reliable world the controller fences no helper and moves no session. */
void controller_take_heartbeat(struct world *world, uint8_t server, const uint8_t *body)
{
    struct health *health = &world->controller.health[server];
    if (world->controller.is_absent || world->reliable)
        return;
    memcpy(health->heartbeat, body, sizeof health->heartbeat);
    health->silence = 0;
    health->live = heartbeat_ready(body) && heartbeat_server(body) == server;
    if (!deserves_trust(health, server) || !is_current(health))
        send_roster(world, server);
}

static void count_silence(struct controller *controller)
{
    EACH_SERVER(server) {
        struct health *health = &controller->health[server];
        health->live &= ++health->silence <= DEATH_ROUNDS;
    }
}

static void write_signals(struct world *world)
{
    const struct controller *controller = &world->controller;
    uint32_t live = 0, working = 0, trusted = 0;
    EACH_SERVER(server) {
        const struct health *health = &controller->health[server];
        live |= health->live && is_current(health) ? server_bit(server) : 0;
        working |= health->drained ? 0 : live & server_bit(server);
        trusted |= deserves_trust(health, server) ? server_bit(server) : 0;
    }
    world->tables.homes = working ? working : live;
    if (world->tables.helpers & ~trusted)
        switch_doubt_stripes(world);
    world->tables.helpers = trusted;
    for (unsigned index = 0; index < FLOWS; index++) {
        struct flow *flow = &world->flows[index];
        flow->exact &= flow->home && world->tables.homes & server_bit(flow->home);
    }
}

static void move_homes(struct world *world)
{
    struct controller *controller = &world->controller;
    for (unsigned index = 0; index < FLOWS; index++) {
        struct flow *flow = &world->flows[index];
        if (flow->home && world->tables.homes & server_bit(flow->home))
            continue;
        flow->home = choose_server(world, world->tables.homes);
        flow->exact = false;
        world->totals->moves += flow->home != 0;
    }
    uint32_t trusted = trusted_servers(controller);
    controller->fenced = trusted & ~world->tables.helpers;
    controller->buckets_are_due =
        trusted != world->tables.helpers || controller->keeping != world->tables.homes;
    EACH_SERVER(server) {
        struct health *health = &controller->health[server];
        health->term += (controller->keeping & ~world->tables.homes & server_bit(server)) != 0;
        health->trusted = world->tables.helpers & server_bit(server);
    }
    controller->keeping = world->tables.homes;
    if (trusted != world->tables.helpers)
        send_rosters(world);
}

static void advance_helper_terms(struct world *world)
{
    struct controller *controller = &world->controller;
    EACH_SERVER(server)
        controller->health[server].helper_term += (controller->fenced & server_bit(server)) != 0;
    if (controller->fenced) {
        switch_doubt_stripes(world);
        world->totals->fences++;
    }
    if (world->now >= controller->announced + SECOND) {
        controller->announced = world->now;
        send_rosters(world);
    }
}

void controller_step(struct world *world)
{
    struct controller *controller = &world->controller;
    if (controller->is_absent)
        return;
    if (world->now >= controller->counted + TICK && !world->reliable) {
        controller->counted = world->now;
        count_silence(controller);
    }
    if (controller->step == APPLY_SIGNALS) {
        write_signals(world);
    } else if (controller->step == APPLY_HOMES) {
        move_homes(world);
    } else if (controller->step == APPLY_HELPER_TERMS) {
        advance_helper_terms(world);
    } else if (controller->buckets_are_due) {
        controller_deal_buckets(world);
        send_rosters(world);
    }
    controller->step = (controller->step + 1) % APPLY_STEPS;
}

void controller_drain(struct world *world, uint8_t server)
{
    world->controller.health[server].drained = true;
    for (unsigned step = 0; step < 2 * APPLY_STEPS; step++)
        controller_step(world);
}
