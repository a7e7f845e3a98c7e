#include "agent.h"

#include <stdlib.h>

#include "advance.h"
#include "drop.h"
#include "intake.h"
#include "orders.h"

#define SHORTEST_SWEEP (10 * MILLISECOND)
#define LONGEST_SWEEP (50 * MILLISECOND)
#define EARLY_HEARTBEAT (10 * MILLISECOND)
enum { REPORT_FRAMES = 8 }; /* in a tick; few enough that they crowd out no heartbeat */
#define SLICE_TIME (500 * MICROSECOND)

struct agent *agent_open(const struct agent_settings *settings, uint64_t now)
{
    struct agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return NULL;
    struct server *server = &agent->server;
    server->now = agent->ticked = now;
    server->link = settings->link;
    server->longest_frame = MESSAGE_AT + MOST_TAG_BYTES + settings->mtu;
    server->workers = settings->workers;
    server->profiles_generation = 1;
    agent->boot = settings->boot;
    agent->slice = STRIPE_PACKETS;
    agent->challenges = settings->challenges;
    cookies_open(&agent->cookies, server);

    agent->suricata.server = server;
    /* Serial numbers start at random, so that an answer meant for an earlier agent or for another
     * worker matches no open ticket. */
    agent->suricata.oldest = agent->suricata.next = settings->boot;
    agent->suricata.feed = settings->home_feed;
    agent->drops = settings->drops;
    agent->suricata.drops = &agent->drops;
    agent->home.server = agent->helper.server = agent->helper.stripes.server = server;
    agent->home.suricata = &agent->suricata;
    agent->helper.records_due = NEVER;
    if (!home_open(&agent->home, settings->buffers) ||
        !stripes_open(&agent->helper.stripes, settings->buffers)) {
        agent_close(agent);
        return NULL;
    }
    return agent;
}

void agent_close(struct agent *agent)
{
    home_close(&agent->home);
    stripes_close(&agent->helper.stripes);
    prefilter_close(agent->server.prefilter);
    profiles_close(agent->server.profiles);
    free(agent);
}

void agent_count_wait(struct agent *agent, uint64_t wait)
{
    wait = smaller(wait, agent->server.now - agent->counted);
    agent->busy += wait;
    agent->counted = agent->server.now;
    agent->home.agent_pause = larger(agent->home.agent_pause, wait);
}

static void take_roster(struct agent *agent, const uint8_t *shim, const uint8_t *body)
{
    struct server *server = &agent->server;
    uint8_t id = shim_home(shim);
    if (id > MAX_SERVERS || roster_spread(body) > SPREAD_NEVER)
        return;
    if (server->helper_term != roster_helper_term(body))
        stripes_expire(&agent->helper.stripes, NEVER);
    if (server->term != roster_term(body))
        home_notice_new_term(&agent->home);
    if (server->trusted & ~roster_trusted(body))
        server->fenced_at = server->now;
    if (shim_tag(shim) && shim_tag(shim) != server->takeover) {
        server->takeover = shim_tag(shim);
        server->takeovers++;
    }
    server->id = id;
    server->helpers = roster_helpers(body);
    server->spread = roster_spread(body);
    server->term = roster_term(body);
    server->helper_term = roster_helper_term(body);
    server->trusted = roster_trusted(body);
}

static bool is_server(uint8_t id)
{
    return id > 0 && id <= MAX_SERVERS;
}

static void take_message(struct agent *agent, const uint8_t *frame, size_t length)
{
    const uint8_t *shim = frame + SHIM_AT;
    uint8_t kind = shim_kind(shim);
    if (kind == KIND_ROSTER)
        take_roster(agent, shim, frame + MESSAGE_AT);
    else if (!agent->server.id || shim_home(shim) != agent->server.id ||
             !is_server(shim_helper(shim)))
        return;
    else if (kind >= KIND_RECORDS && kind <= KIND_ANSWER)
        intake_message(&agent->home, frame, length);
    else if (kind >= KIND_GO && kind <= KIND_ASK)
        orders_take(&agent->helper, frame);
}

void agent_from_switch(struct agent *agent, const uint8_t *frame, size_t length)
{
    const uint8_t *shim = frame + SHIM_AT;
    uint8_t id = agent->server.id;
    if (length < MESSAGE_AT || shim_ether_type(shim) != TYPE_SHIM)
        return;
    if (shim_kind(shim) == KIND_CHALLENGE) {
        cookies_take(&agent->cookies, frame, length);
    } else if (shim_kind(shim) != KIND_INSPECT) {
        if (length >= SHORTEST_FRAME) /* which every fixed header fits */
            take_message(agent, frame, length);
    } else if (id != 0 && shim_helper(shim) == id) {
        helper_receive(&agent->helper, frame, length);
    } else if (id != 0 && shim_helper(shim) == 0 && shim_home(shim) == id) {
        intake_packet(&agent->home, frame, length);
    }
}

void agent_from_home(struct agent *agent, const uint8_t *frame, size_t length)
{
    struct answer answer;
    while (suricata_take_answer(&agent->suricata, frame, length, &answer))
        advance_take_answer(&agent->home, &answer, frame, length);
}

void agent_from_reject(struct agent *agent, const uint8_t *frame, size_t length)
{
    drop_take_reject(&agent->home, frame, length);
}

bool agent_is_ready(const struct agent *agent)
{
    return agent->has_rules && agent->suricata.up && !suricata_is_hung(&agent->suricata);
}

/* Reports go first, so that a controller that sees a drop counted also knows its session. */
static void send_heartbeat(struct agent *agent, unsigned report_frames)
{
    struct server *server = &agent->server;
    names_send(&agent->home.names, server, report_frames);
    reports_send(&agent->home.reports, server, report_frames);
    const struct counters *counters = &server->counters;
    agent->home.has_new_block &= !reports_are_sent(&agent->home.reports);
    agent->last_heartbeat = server->now;
    agent->reported_dropped = counters->dropped;
    agent->reported_ready = agent_is_ready(agent);

    /* Another worker may report this one's terms, which must not overtake its earlier releases. */
    ring_flush(server->link);
    uint8_t *body = message_body(message_begin(server, KIND_HEARTBEAT, HEARTBEAT_BODY_BYTES));
    set_heartbeat_digest(body, server->digest);
    set_heartbeat_boot(body, agent->boot);
    set_heartbeat_capacity(body, (uint32_t)smaller((uint64_t)agent->capacity.estimate, UINT32_MAX));
    set_heartbeat_server(body, server->id);
    set_heartbeat_ready(body, agent->reported_ready);
    set_heartbeat_affinity(body, agent->affinity);
    set_heartbeat_term(body, server->term);
    set_heartbeat_helper_term(body, server->helper_term);
    set_heartbeat_held(body, agent->home.held);
    set_heartbeat_received(body, counters->received);
    set_heartbeat_released(body, counters->released);
    set_heartbeat_dropped(body, counters->dropped);
    set_heartbeat_shed(body, counters->shed);
    set_heartbeat_inspected(body, counters->inspected);
    set_heartbeat_spread(body, counters->spread);
    set_heartbeat_helped(body, counters->helped);
    set_heartbeat_adopted(body, counters->adopted);
    set_heartbeat_suspect(body, counters->suspect);
    set_heartbeat_cleared(body, counters->cleared);
    set_heartbeat_names_lost(body, counters->names_lost);
    set_heartbeat_late(body, counters->late);
    set_heartbeat_offloaded(body, counters->offloaded);
    set_heartbeat_carried(body, counters->carried);
    set_heartbeat_carrying(body, agent->helper.stripes.packets.used);
    set_heartbeat_abandoned(body, counters->abandoned);
    struct ring_stats link = ring_stats(server->link);
    set_heartbeat_overruns(body, link.overflowed + link.oversized);
    set_heartbeat_unsent(body, link.unsent);
    set_heartbeat_challenged(body, counters->challenged);
    set_heartbeat_proofs(body, counters->proofs);
    set_heartbeat_bad_proofs(body, counters->bad_proofs);
    set_heartbeat_vouched(body, counters->vouched);
    set_heartbeat_unfit(body, counters->unfit);
    set_heartbeat_unanswered(body, ring_stats(agent->challenges).overflowed);
    for (size_t cause = 0; cause < CAUSES; cause++)
        set_cause_count_packets(body + HEARTBEAT_BYTES + cause * CAUSE_COUNT_BYTES,
                                counters->causes[cause]);
    if (workers_merge_heartbeat(&server->workers, body, server->now))
        message_send(server, HEARTBEAT_BODY_BYTES);
}

void agent_announce_exit(struct agent *agent)
{
    agent->has_rules = false;
    agent->server.id = 0;
    send_heartbeat(agent, REPORT_FRAMES);
    ring_flush(agent->server.link);
}

/* When to send a heartbeat early: after a change of readiness, or after a drop that leaves nothing
 * held, since a replay waits until every packet is accounted for. And after a block, of which a
 * pair's standby must learn before this firewall can die. */
static uint64_t next_heartbeat(const struct agent *agent)
{
    bool has_dropped = agent->reported_dropped != agent->server.counters.dropped;
    bool is_urgent = agent->reported_ready != agent_is_ready(agent) || agent->home.has_new_block ||
                     (has_dropped && agent->home.held == 0);
    return is_urgent ? agent->last_heartbeat + EARLY_HEARTBEAT : NEVER;
}

static void tick(struct agent *agent)
{
    uint64_t elapsed = agent->server.now - agent->ticked;
    agent->ticked = agent->server.now;
    uint64_t offered = agent->server.counters.received - agent->home.received;
    suricata_tick(&agent->suricata);
    home_tick(&agent->home, agent->busy, elapsed);
    uint32_t finished = agent->helper.finished;
    capacity_observe(&agent->capacity, (struct workload){finished ? agent->busy : 0, finished},
                     offered, elapsed);
    agent->busy = agent->helper.finished = 0;
    stripes_expire(&agent->helper.stripes, larger(agent->server.now, LEASE) - LEASE);
    cookies_tick(&agent->cookies);
    helper_remind_homes(&agent->helper);
    drop_log_read(&agent->drops); /* Suricata blocks if the drop log's pipe fills */
    send_heartbeat(agent, REPORT_FRAMES);
}

static bool awaits_prefilter(const struct agent *agent)
{
    return helper_awaits_prefilter(&agent->helper) || agent->home.waiting[RESOURCE_PREFILTER].first;
}

bool agent_prefilter(struct agent *agent)
{
    if (agent->has_backlog)
        agent_count_wait(agent, NEVER);
    bool has_work = awaits_prefilter(agent);
    /* Other servers may be waiting for what the batch has sent. A lone home saves the call. */
    if (has_work && (agent->helper.stripes.packets.used > 0 || !LIST_EMPTY(&agent->home.busy)))
        ring_flush(agent->server.link);
    helper_prefilter(&agent->helper, agent->slice);
    advance_prefilter(&agent->home, agent->slice);
    agent->has_backlog = has_work && awaits_prefilter(agent);
    return has_work;
}

/* A hand-over waits for the slice to end, and costly rules can spend milliseconds on a stripe. */
void agent_pace_prefilter(struct agent *agent, uint64_t took)
{
    if (took > SLICE_TIME)
        agent->slice = (unsigned)larger(agent->slice / 2, 1);
    else if (agent->has_backlog)
        agent->slice = (unsigned)smaller(2 * (uint64_t)agent->slice, STRIPE_PACKETS);
}

/* When to check the sessions that wait for helpers. Nothing is overdue within a helper's pause. */
static uint64_t next_sweep(const struct agent *agent)
{
    return agent->swept + smaller(SHORTEST_SWEEP + agent->home.helper_pause, LONGEST_SWEEP);
}

uint64_t agent_end_batch(struct agent *agent)
{
    uint64_t now = agent->server.now;
    helper_settle(&agent->helper);
    if (now >= next_sweep(agent)) {
        agent->swept = now;
        advance_chase(&agent->home);
    }
    advance_waiting(&agent->home);
    if (now >= agent->ticked + TICK)
        tick(agent);
    else if (now >= next_heartbeat(agent))
        send_heartbeat(agent, 1);

    uint64_t due = smaller(agent->ticked + TICK, next_heartbeat(agent));
    due = smaller(due, suricata_fence(&agent->suricata));
    due = smaller(due, agent->helper.records_due);
    ring_flush(agent->server.link); /* first, as Suricata may use up a capped server's CPU */
    ring_flush(agent->suricata.feed);
    if (awaits_prefilter(agent))
        return now;
    return LIST_EMPTY(&agent->home.busy) ? due : smaller(due, next_sweep(agent));
}

bool agent_can_defer(const struct agent *agent)
{
    return agent->helper.records_due != NEVER || home_awaits_done(&agent->home);
}

void agent_set_rules(struct agent *agent, uint64_t digest, struct prefilter *prefilter)
{
    struct server *server = &agent->server;
    agent->has_rules = true;
    if (!prefilter && !server->prefilter)
        return;
    helper_forget_verdicts(&agent->helper);
    prefilter_close(server->prefilter);
    server->prefilter = prefilter;
    server->digest = prefilter ? digest : 0;
    server->generation++;
}

void agent_set_profiles(struct agent *agent, struct profiles *profiles)
{
    profiles_close(agent->server.profiles);
    agent->server.profiles = profiles;
    agent->server.profiles_generation++;
}

void agent_forget_home(struct agent *agent)
{
    home_forget(&agent->home);
    suricata_forget(&agent->suricata);
    agent->boot++;
}
