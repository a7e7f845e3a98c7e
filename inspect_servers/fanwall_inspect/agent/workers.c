#include "workers.h"

#include <errno.h>
#include <linux/filter.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "server.h"

#define STALE (2 * SECOND) /* a worker this silent is not ready; CPU caps cause shorter pauses */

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

_Static_assert(KIND_ANSWER - KIND_RECORDS == 3 && KIND_RECALL - KIND_GO == 2 &&
                   KIND_GO == KIND_ANSWER + 1,
               "the filter tests for ranges of kinds");

int workers_filter(const struct workers *workers, int socket_fd)
{
    /* A jump's two numbers are how many instructions to pass over if it holds, and if not. */
    struct sock_filter program[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_KIND_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KIND_INSPECT, 3, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, KIND_RECORDS, 0, 12), /* others go to every worker */
        BPF_JUMP(BPF_JMP | BPF_JGT | BPF_K, KIND_RECALL, 11, 0),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, KIND_GO, 4, 2),
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, SHIM_AT + SHIM_HELPER_AT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 0, 0, 2),
        /* For a home, by slot. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SHIM_AT + SHIM_SLOT_AT),
        BPF_STMT(BPF_JMP | BPF_JA, 4),
        /* For a helper, by a hash of the stripe. A remainder would follow the servers' rotation. */
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, SHIM_AT + SHIM_TAG_AT),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, STRIPE_BITS),
        BPF_STMT(BPF_ALU | BPF_MUL | BPF_K, GOLDEN_RATIO),
        BPF_STMT(BPF_ALU | BPF_RSH | BPF_K, 16),
        BPF_STMT(BPF_ALU | BPF_MOD | BPF_K, workers->others + 1),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, workers->index, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog filter = {.len = sizeof program / sizeof *program, .filter = program};
    return setsockopt(socket_fd, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) ? errno : 0;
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
    if (heartbeat_server(body) != heartbeat_server(sum) || now > beat->time + STALE)
        set_heartbeat_server(sum, 0);
    if ((int8_t)(heartbeat_term(body) - heartbeat_term(sum)) < 0)
        set_heartbeat_term(sum, heartbeat_term(body));
    if ((int8_t)(heartbeat_helper_term(body) - heartbeat_helper_term(sum)) < 0)
        set_heartbeat_helper_term(sum, heartbeat_helper_term(body));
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
