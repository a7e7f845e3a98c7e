/* usage: cable DELAY_NS LOSS TRUNK END VLAN [END VLAN ...]
 *
 * Frames from an end get its VLAN tag and go to the trunk. Frames from the trunk go, without the
 * tag, to the end with their VLAN. The end with VLAN 0 takes all other frames unchanged. */
#include <errno.h>
#include <net/ethernet.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "clock.h"
#include "ring.h"

enum {
    MAX_PORTS = 256,
    TRUNK = 0,
    RING_SLOTS = 4096,
    QUEUE_FRAMES = 32768, /* in flight at once; more are lost, as on a full link */
    MAC_BYTES = 2 * ETH_ALEN,
    TAG_BYTES = 4,
    VLAN_MASK = 0xfff,
    NANOSECONDS = 1000000000,
};

struct port {
    struct ring *ring;
    unsigned vlan;
};

struct delayed_frame {
    uint64_t due;
    struct ring *to;
    uint32_t length;
    uint8_t *data;
};

struct cable {
    uint64_t delay;
    double loss;
    unsigned short random[3];
    struct port ports[MAX_PORTS];
    size_t port_count;
    struct delayed_frame queue[QUEUE_FRAMES];
    size_t first, count;
    uint32_t capacity;
};

static void add_tag(struct ring_frame *frame, unsigned vlan)
{
    const uint8_t tag[TAG_BYTES] = {ETHERTYPE_VLAN >> 8, ETHERTYPE_VLAN & 0xff, vlan >> 8, vlan};
    frame->data = memmove(frame->data - TAG_BYTES, frame->data, MAC_BYTES);
    frame->length += TAG_BYTES;
    memcpy(frame->data + MAC_BYTES, tag, TAG_BYTES);
}

static void remove_tag(struct ring_frame *frame)
{
    frame->data = memmove(frame->data + TAG_BYTES, frame->data, MAC_BYTES);
    frame->length -= TAG_BYTES;
}

static unsigned vlan_of(const struct ring_frame *frame)
{
    const uint8_t *tag = frame->data + MAC_BYTES;
    if (frame->length < ETH_HLEN + TAG_BYTES || (tag[0] << 8 | tag[1]) != ETHERTYPE_VLAN)
        return 0;
    return (tag[2] << 8 | tag[3]) & VLAN_MASK;
}

/* Returns the ring to send the frame on, or NULL to drop it. Adds or removes its VLAN tag. */
static struct ring *route(const struct cable *cable, size_t from, struct ring_frame *frame)
{
    if (from != TRUNK) {
        if (cable->ports[from].vlan)
            add_tag(frame, cable->ports[from].vlan);
        return cable->ports[TRUNK].ring;
    }
    struct ring *untagged = NULL;
    for (size_t end = TRUNK + 1; end < cable->port_count; end++) {
        const struct port *port = &cable->ports[end];
        if (!port->vlan) {
            untagged = port->ring;
        } else if (port->vlan == vlan_of(frame)) {
            remove_tag(frame);
            return port->ring;
        }
    }
    return untagged;
}

static void take_frames(struct cable *cable, size_t from)
{
    struct ring_frame frames[RING_BATCH];
    size_t count = ring_receive(cable->ports[from].ring, frames, RING_BATCH);
    uint64_t due = clock_now(CLOCK_MONOTONIC) + cable->delay;
    for (struct ring_frame *frame = frames; frame < frames + count; frame++) {
        struct ring *to = route(cable, from, frame);
        if (!to || frame->length > cable->capacity || cable->count == QUEUE_FRAMES ||
            erand48(cable->random) < cable->loss)
            continue;
        struct delayed_frame *delayed = &cable->queue[(cable->first + cable->count++) % QUEUE_FRAMES];
        delayed->due = due;
        delayed->to = to;
        delayed->length = frame->length;
        memcpy(delayed->data, frame->data, frame->length);
    }
    ring_release(cable->ports[from].ring);
}

/* Sends the frames whose delay has passed by `time`. */
static void deliver(struct cable *cable, uint64_t time)
{
    while (cable->count && cable->queue[cable->first].due <= time) {
        const struct delayed_frame *delayed = &cable->queue[cable->first];
        ring_send(delayed->to, delayed->data, delayed->length);
        cable->count--;
        /* An empty queue restarts at slot 0, so that a short one stays in the CPU's cache. */
        cable->first = cable->count ? (cable->first + 1) % QUEUE_FRAMES : 0;
    }
    for (size_t i = 0; i < cable->port_count; i++)
        ring_flush(cable->ports[i].ring);
}

static int carry(struct cable *cable)
{
    struct pollfd waits[MAX_PORTS];
    for (size_t i = 0; i < cable->port_count; i++)
        waits[i] = (struct pollfd){.fd = ring_fd(cable->ports[i].ring), .events = POLLIN};
    for (;;) {
        uint64_t time = clock_now(CLOCK_MONOTONIC);
        deliver(cable, time);
        uint64_t left = cable->queue[cable->first].due - time;
        struct timespec pause = {(time_t)(left / NANOSECONDS), (long)(left % NANOSECONDS)};
        if (ppoll(waits, cable->port_count, cable->count ? &pause : NULL, NULL) < 0 &&
            errno != EINTR) {
            perror("ppoll");
            return EXIT_FAILURE;
        }
        for (size_t i = 0; i < cable->port_count; i++) {
            if (waits[i].revents & POLLERR)
                ring_take_error(cable->ports[i].ring);
            take_frames(cable, i);
        }
    }
}

static bool add_port(struct cable *cable, const char *interface, unsigned vlan)
{
    struct port *port = &cable->ports[cable->port_count++];
    int error = ring_open(interface, RING_SLOTS, &port->ring);
    if (error)
        fprintf(stderr, "cannot open %s: %s\n", interface, strerror(error));
    else
        ring_use_xdp(port->ring);
    port->vlan = vlan;
    return !error;
}

int main(int argc, char **argv)
{
    static struct cable cable = {.random = {1, 2, 3}};
    if (argc < 6 || argc % 2 || (argc - 2) / 2 > MAX_PORTS) {
        fputs("usage: cable DELAY_NS LOSS TRUNK END VLAN [END VLAN ...]\n", stderr);
        return EXIT_FAILURE;
    }
    cable.delay = strtoull(argv[1], NULL, 10);
    cable.loss = strtod(argv[2], NULL);
    if (!add_port(&cable, argv[3], 0))
        return EXIT_FAILURE;
    for (int i = 4; i < argc; i += 2)
        if (!add_port(&cable, argv[i], (unsigned)strtoul(argv[i + 1], NULL, 10)))
            return EXIT_FAILURE;

    cable.capacity = ring_frame_capacity(cable.ports[TRUNK].ring);
    uint8_t *storage = calloc(QUEUE_FRAMES, cable.capacity);
    if (!storage) {
        perror("calloc");
        return EXIT_FAILURE;
    }
    for (size_t i = 0; i < QUEUE_FRAMES; i++)
        cable.queue[i].data = storage + (i * cable.capacity);

    puts("ready");
    fflush(stdout);
    int status = carry(&cable);
    free(storage);
    return status;
}
