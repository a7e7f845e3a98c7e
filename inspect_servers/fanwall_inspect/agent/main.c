/* The process around the agent: its rings, its clock and its one loop. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <poll.h>
#include <sched.h>
#include <sys/random.h>
#include <unistd.h>

#include "clock.h"
#include "control.h"
#include "tcp_shadow.h"
#include "link_filter.h"
#include "options.h"

enum { BUFFERS = 16384, BATCH = 256, HOME_BURST = 8 };
enum { DOORBELL = PORTS, CHALLENGES, RINGS, CONTROL = RINGS };
enum { CHALLENGE_RING_BYTES = 6 << 20 }; /* 80 ms of 50,000 SYNs a second, at an MTU of 1,500 */
#define COLLECTION_DELAY (300 * MICROSECOND)

/* A ring that Suricata answers on must fit all open tickets: a lost answer would read as a drop. */
static const uint32_t RING_SLOTS[PORTS] = {
    [LINK] = 4096, [HOME_FEED] = 1, [HOME_BACK] = 512, [REJECTS] = 512,
};

typedef void frame_handler(struct agent *agent, const uint8_t *frame, size_t length);

static void enter_namespace(const char *path)
{
    int namespace = open(path, O_RDONLY | O_CLOEXEC);
    if (namespace < 0 || setns(namespace, CLONE_NEWNET) != 0)
        err(1, "cannot enter the network namespace %s", path);
    close(namespace);
}

static void open_rings(const struct options *options, struct ring **rings)
{
    /* The kernel serves the newer socket first, so a frame is in the link's ring when it rings. */
    errno = ring_open(options->interfaces[LINK], 1, &rings[DOORBELL]);
    if (errno == 0)
        errno = ring_open(options->interfaces[LINK], CHALLENGE_RING_BYTES / options->mtu,
                          &rings[CHALLENGES]);
    if (errno != 0)
        err(1, "cannot open %s", options->interfaces[LINK]);
    for (int port = LINK; port < PORTS; port++) {
        const char *interface = options->interfaces[port];
        errno = ring_open(interface, RING_SLOTS[port], &rings[port]);
        if (errno != 0)
            err(1, "cannot open %s", interface);
        if (port == LINK || port == HOME_FEED)
            ring_use_xdp(rings[port]);
        uint32_t needed = options->mtu + SHIM_BYTES + MOST_TAG_BYTES;
        uint32_t framing = ETHERNET_BYTES + TYPE_BYTES + 2 * VLAN_BYTES;
        if (ring_frame_capacity(rings[port]) < needed + framing)
            errx(1, "%s needs an MTU of at least %u to carry packets of %u bytes", interface,
                 needed, options->mtu);
        if (port == LINK && options->namespace)
            enter_namespace(options->namespace);
    }
}

static void drop_privileges(const struct options *options)
{
    if (options->uid != 0 &&
        (setgroups(0, NULL) != 0 || setgid(options->gid) != 0 || setuid(options->uid) != 0))
        err(1, "cannot become user %u", options->uid);
}

static void handle(struct agent *agent, frame_handler *handler, const struct ring_frame *frames,
                   size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (i + 2 < count)
            memory_prefetch(frames[i + 2].data, frames[i + 2].length);
        handler(agent, frames[i].data, frames[i].length);
    }
}

static size_t drain(struct agent *agent, frame_handler *handler, struct ring *ring, size_t limit)
{
    struct ring_frame frames[BATCH];
    size_t count = ring_receive(ring, frames, limit);
    handle(agent, handler, frames, count);
    ring_release(ring);
    return count;
}

/* Returns whether a ring may have more. */
static bool take_frames(struct agent *agent, struct ring **rings, bool by_doorbell)
{
    /* Take answers, then rejects, then handle the answers. Suricata sends a reject before any later
     * answer, so each reject is handled while its ticket is still open. */
    struct ring_frame answers[BATCH];
    size_t most = ring_receive(rings[HOME_BACK], answers, BATCH);
    if (most > 0)
        drop_log_read(&agent->drops);
    while (drain(agent, agent_from_reject, rings[REJECTS], BATCH) == BATCH)
        continue;
    handle(agent, agent_from_home, answers, most);
    ring_release(rings[HOME_BACK]);

    uint64_t arrival = ring_next_arrival(rings[by_doorbell ? DOORBELL : LINK]);
    if (arrival != 0)
        agent_count_wait(agent, larger(clock_now(CLOCK_REALTIME), arrival) - arrival);
    if (by_doorbell) {
        ring_receive(rings[DOORBELL], answers, BATCH);
        ring_release(rings[DOORBELL]);
    }
    most = larger(most, drain(agent, agent_from_switch, rings[LINK], BATCH));
    /* While inspection is behind, a flood gets only a small share of the time. */
    size_t challenges = most == BATCH ? BATCH / 4 : BATCH;
    most = larger(most, drain(agent, agent_from_switch, rings[CHALLENGES], challenges));
    return most == BATCH;
}

/* Waking the agent costs Suricata about as much as inspecting a packet. So while it has a burst
 * of packets, collect its answers on a timer and not by poll. Returns the timer's deadline. */
static uint64_t await_answers(struct pollfd *back, const struct suricata *suricata)
{
    uint64_t due = suricata->progressed + COLLECTION_DELAY;
    bool is_working = suricata_backlog(suricata) >= HOME_BURST && suricata->server->now < due;
    back->events = is_working ? 0 : POLLIN;
    return is_working ? due : NEVER;
}

static void run(struct agent *agent, struct ring **rings, int config)
{
    struct control control = {.config = config};
    struct pollfd sources[RINGS + 1];
    for (int port = 0; port < RINGS; port++) {
        bool wakes = port == LINK || port == HOME_BACK || port == CHALLENGES;
        sources[port] = (struct pollfd){.fd = ring_fd(rings[port]), .events = wakes ? POLLIN : 0};
    }
    sources[CONTROL] = (struct pollfd){.fd = STDIN_FILENO, .events = POLLIN};

    for (;;) {
        uint64_t began = clock_now(CLOCK_MONOTONIC);
        agent_set_time(agent, began);
        bool more = take_frames(agent, rings, sources[DOORBELL].events);
        if (sources[CONTROL].revents && !control_read(&control, agent))
            return;
        uint64_t slice_began = clock_now(CLOCK_MONOTONIC);
        if (agent_prefilter(agent)) {
            agent_set_time(agent, clock_now(CLOCK_MONOTONIC));
            agent_pace_prefilter(agent, agent->server.now - slice_began);
            agent_count_wait(agent, agent->server.now - began);
        }
        uint64_t due = agent_end_batch(agent);
        control_report(&control, agent);

        due = smaller(due, await_answers(&sources[HOME_BACK], &agent->suricata));
        bool can_defer = agent_can_defer(agent);
        sources[LINK].events = can_defer ? 0 : POLLIN;
        sources[DOORBELL].events = can_defer ? POLLIN : 0;
        uint64_t wait = more ? 0 : due - smaller(due, agent->server.now);
        struct timespec timeout = {(time_t)(wait / SECOND), (long)(wait % SECOND)};
        if (ppoll(sources, RINGS + 1, &timeout, NULL) < 0 && errno != EINTR)
            err(1, "cannot wait for packets");
        for (int port = 0; port < RINGS; port++)
            if (sources[port].revents & POLLERR)
                ring_take_error(rings[port]);
    }
}

int main(int argc, char **argv)
{
    struct options options = options_parse(argc, argv);
    shadow_follow_series(options.series);
    struct ring *rings[RINGS];
    open_rings(&options, rings);
    if (link_filter(rings[DOORBELL], &options.workers, true) != 0 ||
        link_filter(rings[LINK], &options.workers, false) != 0 ||
        link_filter_challenges(rings[CHALLENGES], &options.workers) != 0)
        err(1, "cannot filter the link");
    drop_privileges(&options);
    struct drop_reader drops = {
        .pipe = options.drop_log,
        .shared = options.workers.others > 0,
        .worker = options.workers.index,
    };
    errno = workers_join(&options.workers, options.shared_file, &drops.log);
    if (errno != 0)
        err(1, "cannot join the other workers");

    struct agent_settings settings = {
        .link = rings[LINK],
        .challenges = rings[CHALLENGES],
        .home_feed = rings[HOME_FEED],
        .drops = drops,
        .mtu = options.mtu,
        .buffers = BUFFERS,
        .workers = options.workers,
    };
    if (getrandom(&settings.boot, sizeof settings.boot, 0) < 0)
        err(1, "cannot get a random number");
    struct agent *agent = agent_open(&settings, clock_now(CLOCK_MONOTONIC));
    if (!agent)
        errx(1, "cannot reserve memory for %d packets of %u bytes", BUFFERS, options.mtu);

    run(agent, rings, options.config);
    agent_announce_exit(agent);
    agent_close(agent);
    for (int port = 0; port < RINGS; port++)
        ring_close(rings[port]);
    return 0;
}
