#include "workers.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <unistd.h>

#include "server.h"

#define STALE (2 * SECOND) /* a worker this silent is not ready; CPU caps cause shorter pauses */
#define STALLED (6 * TICK) /* and one this silent has its server fenced as a helper */

/* A worker's heartbeat, double-buffered so that a reader never has to wait for the writer. */
struct shared_heartbeat {
    _Atomic uint32_t written;
    struct beat {
        uint64_t time;
        uint8_t body[HEARTBEAT_BODY_BYTES];
    } copies[2];
};

struct shared {
    struct shared_heartbeat heartbeats[MAX_WORKERS];
    struct drop_log log;
};

int workers_join(struct workers *workers, int shared_file, struct drop_log **log)
{
    if (workers->others > 0 && ftruncate(shared_file, sizeof(struct shared)) != 0)
        return errno;
    int map = workers->others > 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
    struct shared *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, map, shared_file, 0);
    if (shared == MAP_FAILED)
        return errno;
    workers->heartbeats = shared->heartbeats;
    *log = &shared->log;
    return 0;
}

static void publish(struct shared_heartbeat *shared, const uint8_t *body, uint64_t now)
{
    uint32_t next = shared->written + 1;
    shared->copies[next % 2].time = now;
    memcpy(shared->copies[next % 2].body, body, HEARTBEAT_BODY_BYTES);
    shared->written = next;
}

static struct beat latest(struct shared_heartbeat *shared)
{
    for (;;) {
        uint32_t written = shared->written;
        struct beat beat = shared->copies[written % 2];
        atomic_thread_fence(memory_order_acquire);
        if (shared->written == written)
            return beat;
    }
}

static void add(uint8_t *sum, const struct beat *beat, uint64_t now)
{
    const uint8_t *body = beat->body;
    if (heartbeat_digest(body) != heartbeat_digest(sum))
        set_heartbeat_digest(sum, 0);
    if (heartbeat_server(body) != heartbeat_server(sum))
        set_heartbeat_server(sum, 0);
    if ((int8_t)(heartbeat_term(body) - heartbeat_term(sum)) < 0)
        set_heartbeat_term(sum, heartbeat_term(body));
    if ((int8_t)(heartbeat_helper_term(body) - heartbeat_helper_term(sum)) < 0)
        set_heartbeat_helper_term(sum, heartbeat_helper_term(body));
    if (now > beat->time + STALLED)
        set_heartbeat_stalled(sum, 1);
    if (!heartbeat_ready(body) || now > beat->time + STALE)
        set_heartbeat_ready(sum, 0);
    set_heartbeat_boot(sum, heartbeat_boot(sum) + heartbeat_boot(body));
    set_heartbeat_held(sum, heartbeat_held(sum) + heartbeat_held(body));
    /* Tags give every worker the same share, so the slowest sets the pace. */
    if (heartbeat_capacity(body) < heartbeat_capacity(sum))
        set_heartbeat_capacity(sum, heartbeat_capacity(body));
    for (size_t at = HEARTBEAT_RECEIVED_AT; at < HEARTBEAT_BODY_BYTES; at += sizeof(uint64_t))
        store_bytes(sum + at, 8, load_bytes(sum + at, 8) + load_bytes(body + at, 8));
}

bool workers_merge_heartbeat(struct workers *workers, uint8_t *body, uint64_t now)
{
    if (workers->index != 0) {
        publish(&workers->heartbeats[workers->index], body, now);
        return false;
    }
    for (uint32_t other = 1; other <= workers->others; other++) {
        struct beat beat = latest(&workers->heartbeats[other]);
        add(body, &beat, now);
    }
    uint64_t capacity = (uint64_t)heartbeat_capacity(body) * (workers->others + 1);
    set_heartbeat_capacity(body, (uint32_t)smaller(capacity, UINT32_MAX));
    return true;
}
