/* The forwarding thread: from the interfaces and the CPU port, through a program, and out again.
 * It sleeps in poll when idle. The CPU port is a socket whose other end Python holds. A message on
 * that socket is a series of frames, each preceded by its length as a u32. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "sink.h"

enum {
    SWEEPS_PER_POLL = 4, /* passes over busy interfaces before the CPU port gets a turn */
    CPU_FRAMES_PER_POLL = SWEEPS_PER_POLL * PIPELINE_BATCH,
    WATCH_STOP = 0,
    WATCH_CPU,
    WATCH_INTERFACES,
    CPU_MESSAGE_BYTES = sizeof(u32) + MAX_FRAME_BYTES,
};

struct ports {
    struct sink sink;
    process_frames *process; /* NULL until there is a program */
    struct pipeline *pipeline;
    pthread_t thread;
    bool running;
    bool arrival_order;

    u32 count;
    u32 numbers[PORT_COUNT];
    struct ring *rings[PORT_COUNT]; /* by port number */
    u64 too_long[PORT_COUNT];
    struct pollfd watched[WATCH_INTERFACES + PORT_COUNT];

    u32 cpu_port;
    struct ring_stats cpu_stats;
    u8 from_cpu[CPU_MESSAGE_BYTES];
    u8 to_cpu[CPU_MESSAGE_BYTES];
    size_t to_cpu_bytes;
    u32 to_cpu_frames;
};

static void flush_cpu_port(struct ports *ports)
{
    if (ports->to_cpu_frames == 0)
        return;
    if (send(ports->watched[WATCH_CPU].fd, ports->to_cpu, ports->to_cpu_bytes,
             MSG_DONTWAIT | MSG_NOSIGNAL) < 0)
        ports->cpu_stats.unsent += ports->to_cpu_frames;
    else
        ports->cpu_stats.sent += ports->to_cpu_frames;
    ports->to_cpu_bytes = ports->to_cpu_frames = 0;
}

static u8 *reserve_for_cpu(struct ports *ports, size_t length)
{
    if (length > MAX_FRAME_BYTES)
        return NULL;
    if (ports->to_cpu_bytes + sizeof(u32) + length > sizeof ports->to_cpu)
        flush_cpu_port(ports);
    return ports->to_cpu + ports->to_cpu_bytes + sizeof(u32);
}

static void commit_for_cpu(struct ports *ports, u32 length)
{
    memcpy(ports->to_cpu + ports->to_cpu_bytes, &length, sizeof length);
    ports->to_cpu_bytes += sizeof length + length;
    ports->to_cpu_frames++;
}

static u8 *reserve(struct sink *sink, u32 port, size_t length)
{
    struct ports *ports = (struct ports *)sink;
    if (port == ports->cpu_port)
        return reserve_for_cpu(ports, length);
    struct ring *ring = port < PORT_COUNT ? ports->rings[port] : NULL;
    if (!ring)
        return NULL;
    if (length <= ring_frame_capacity(ring))
        return ring_reserve(ring);
    ports->too_long[port]++;
    return NULL;
}

static void commit(struct sink *sink, u32 port, size_t length)
{
    struct ports *ports = (struct ports *)sink;
    if (port == ports->cpu_port)
        commit_for_cpu(ports, (u32)length);
    else
        ring_commit(ports->rings[port], length);
}

static void forward(struct ports *ports, u32 port, const struct ring_frame *frames, size_t count)
{
    if (ports->process)
        ports->process(ports->pipeline, port, frames, count, &ports->sink);
}

static void flush(struct ports *ports)
{
    for (u32 i = 0; i < ports->count; i++)
        ring_flush(ports->rings[ports->numbers[i]]);
    flush_cpu_port(ports);
}

static size_t forward_from(struct ports *ports, u32 port, size_t limit)
{
    struct ring_frame frames[PIPELINE_BATCH];
    size_t count = ring_receive(ports->rings[port], frames, limit);
    if (count > 0) {
        forward(ports, port, frames, count);
        ring_release(ports->rings[port]);
    }
    return count;
}

/* The port whose next frame is the oldest, or PORT_COUNT. */
static u32 oldest_port(const struct ports *ports)
{
    u32 oldest = PORT_COUNT;
    u64 earliest = UINT64_MAX;
    for (u32 i = 0; i < ports->count; i++) {
        u64 arrival = ring_next_arrival(ports->rings[ports->numbers[i]]);
        if (arrival != 0 && arrival < earliest) {
            earliest = arrival;
            oldest = ports->numbers[i];
        }
    }
    return oldest;
}

static bool merge_interfaces(struct ports *ports)
{
    int count = 0;
    /* Search twice: during the first search, an older frame may land in a ring already passed. */
    for (; count < PIPELINE_BATCH && oldest_port(ports) != PORT_COUNT; count++)
        forward_from(ports, oldest_port(ports), 1);
    flush(ports);
    return count > 0;
}

static bool sweep_interfaces(struct ports *ports)
{
    if (ports->arrival_order)
        return merge_interfaces(ports);
    bool busy = false;
    for (u32 i = 0; i < ports->count; i++) {
        if (forward_from(ports, ports->numbers[i], PIPELINE_BATCH) > 0) {
            flush(ports);
            busy = true;
        }
    }
    return busy;
}

/* Takes one message, and returns how many frames it had. */
static size_t forward_from_cpu(struct ports *ports)
{
    ssize_t size =
        recv(ports->watched[WATCH_CPU].fd, ports->from_cpu, sizeof ports->from_cpu, MSG_DONTWAIT);
    size_t count = 0;
    for (ssize_t offset = 0; offset < size; count++) {
        struct ring_frame frame = {.data = ports->from_cpu + offset + sizeof(u32)};
        memcpy(&frame.length, ports->from_cpu + offset, sizeof(u32));
        offset += (ssize_t)sizeof(u32) + frame.length;
        forward(ports, ports->cpu_port, &frame, 1);
    }
    ports->cpu_stats.received += count;
    flush(ports);
    return count;
}

static void drain_cpu_port(struct ports *ports)
{
    size_t total = 0;
    size_t count;
    while (total < CPU_FRAMES_PER_POLL && (count = forward_from_cpu(ports)) > 0)
        total += count;
}

static void *run(void *argument)
{
    struct ports *ports = argument;
    for (;;) {
        for (int sweeps = 0; sweeps < SWEEPS_PER_POLL && sweep_interfaces(ports);)
            sweeps++;
        if (poll(ports->watched, WATCH_INTERFACES + ports->count, -1) < 0)
            continue;
        if (ports->watched[WATCH_STOP].revents)
            return NULL;
        if (ports->watched[WATCH_CPU].revents)
            drain_cpu_port(ports);
        for (u32 i = 0; i < ports->count; i++)
            if (ports->watched[WATCH_INTERFACES + i].revents & POLLERR)
                ring_take_error(ports->rings[ports->numbers[i]]);
    }
}

/* Returns NULL on failure. */
struct ports *ports_create(u32 cpu_port, int cpu_socket, bool arrival_order)
{
    struct ports *ports = calloc(1, sizeof *ports);
    int stop = ports ? eventfd(0, EFD_CLOEXEC) : -1;
    if (stop < 0) {
        free(ports);
        return NULL;
    }
    ports->sink = (struct sink){reserve, commit};
    ports->cpu_port = cpu_port;
    ports->arrival_order = arrival_order;
    ports->watched[WATCH_STOP] = (struct pollfd){.fd = stop, .events = POLLIN};
    ports->watched[WATCH_CPU] = (struct pollfd){.fd = cpu_socket, .events = POLLIN};
    return ports;
}

static void stop(struct ports *ports)
{
    if (!ports->running)
        return;
    eventfd_t signals;
    eventfd_write(ports->watched[WATCH_STOP].fd, 1);
    pthread_join(ports->thread, NULL);
    eventfd_read(ports->watched[WATCH_STOP].fd, &signals);
    ports->running = false;
}

/* Opens or reopens a port, with its counts at zero. Forwarding stops until ports_start is called.
 * Returns 0 or an errno, as does ports_start. */
int ports_open(struct ports *ports, u32 port, const char *interface, u32 slots, u32 mark, bool xdp)
{
    if (port >= PORT_COUNT)
        return EINVAL;
    stop(ports);
    struct ring *ring = NULL;
    int error = ring_open(interface, slots, &ring);
    if (!error)
        error = ring_mark(ring, mark);
    if (error) {
        ring_close(ring);
        return error;
    }
    ring_close(ports->rings[port]);
    ports->rings[port] = ring;
    ports->too_long[port] = 0;
    if (xdp)
        ring_use_xdp(ring);

    u32 place = 0;
    while (place < ports->count && ports->numbers[place] != port)
        place++;
    ports->count += place == ports->count;
    ports->numbers[place] = port;
    ports->watched[WATCH_INTERFACES + place] =
        (struct pollfd){.fd = ring_fd(ring), .events = POLLIN};
    return 0;
}

/* Starts forwarding through this pipeline. On return, the previous one is no longer in use. */
int ports_start(struct ports *ports, process_frames *process, struct pipeline *pipeline)
{
    stop(ports);
    ports->process = process;
    ports->pipeline = pipeline;
    int error = pthread_create(&ports->thread, NULL, run, ports);
    ports->running = error == 0;
    if (ports->running)
        pthread_setname_np(ports->thread, "forwarding");
    return error;
}

void ports_stats(struct ports *ports, u32 port, struct ring_stats *stats)
{
    *stats = port == ports->cpu_port ? ports->cpu_stats : ring_stats(ports->rings[port]);
    stats->unsent += ports->too_long[port];
    stats->too_long += ports->too_long[port];
}

void ports_destroy(struct ports *ports)
{
    stop(ports);
    for (u32 i = 0; i < ports->count; i++)
        ring_close(ports->rings[ports->numbers[i]]);
    close(ports->watched[WATCH_STOP].fd);
    free(ports);
}
