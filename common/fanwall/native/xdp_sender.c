#include "xdp_sender.h"

#include <errno.h>
#include <linux/if_xdp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "clock.h"

enum {
    /* These limit the frames in flight. Both exceed the backlog of the veth's other end. */
    COMPLETIONS = 1 << 15,
    SEND_BUFFER_BYTES = 1 << 26,
};

/* A veth that receives in a thread of its own queues only 256 frames, and drops the rest of a burst
 * whenever that thread has no core. So a sender naps and tries again, but on average for only a
 * small part of its time, or one full port would hold up all others. In nanoseconds: */
enum { NAP = 50 * 1000, NAP_INTERVAL = 1000 * 1000, NAPS_AT_ONCE = 64 };

/* A ring buffer shared with the kernel. */
struct queue {
    void *map;
    size_t map_bytes;
    uint32_t *producer;
    uint32_t *consumer;
    void *entries;
};

struct xdp_sender {
    int socket;
    const uint8_t *memory;
    struct queue outgoing;
    struct queue completed;
    uint64_t next_nap; /* the time up to which its allowance of naps is spent */
};

static int set_size(const struct xdp_sender *sender, int ring, int entries)
{
    return setsockopt(sender->socket, SOL_XDP, ring, &entries, sizeof entries);
}

static int map_queue(struct queue *queue, int socket_fd, off_t which,
                     const struct xdp_ring_offset *offsets, size_t entries_bytes)
{
    size_t bytes = offsets->desc + entries_bytes;
    uint8_t *map = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, socket_fd, which);
    if (map == MAP_FAILED)
        return -1;
    *queue = (struct queue){
        .map = map,
        .map_bytes = bytes,
        .producer = (uint32_t *)(map + offsets->producer),
        .consumer = (uint32_t *)(map + offsets->consumer),
        .entries = map + offsets->desc,
    };
    return 0;
}

static int set_up(struct xdp_sender *sender, int interface_index, size_t bytes)
{
    struct xdp_umem_reg memory;
    memset(&memory, 0, sizeof memory); /* a newer kernel reads what older headers call padding */
    memory.addr = (uintptr_t)sender->memory;
    memory.len = bytes;
    memory.chunk_size = XDP_CHUNK_BYTES;
    struct sockaddr_xdp address = {
        .sxdp_family = AF_XDP, .sxdp_flags = XDP_COPY, .sxdp_ifindex = (uint32_t)interface_index};
    struct xdp_mmap_offsets offsets;
    socklen_t size = sizeof offsets;
    int buffer = SEND_BUFFER_BYTES;
    int fd = sender->socket;
    return setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &buffer, sizeof buffer) ||
           setsockopt(fd, SOL_XDP, XDP_UMEM_REG, &memory, sizeof memory) ||
           set_size(sender, XDP_UMEM_FILL_RING, 1) ||
           set_size(sender, XDP_UMEM_COMPLETION_RING, COMPLETIONS) ||
           set_size(sender, XDP_TX_RING, XDP_MOST_FRAMES) ||
           getsockopt(fd, SOL_XDP, XDP_MMAP_OFFSETS, &offsets, &size) ||
           map_queue(&sender->outgoing, fd, XDP_PGOFF_TX_RING, &offsets.tx,
                     XDP_MOST_FRAMES * sizeof(struct xdp_desc)) ||
           map_queue(&sender->completed, fd, XDP_UMEM_PGOFF_COMPLETION_RING, &offsets.cr,
                     COMPLETIONS * sizeof(uint64_t)) ||
           bind(fd, (struct sockaddr *)&address, sizeof address);
}

struct xdp_sender *xdp_sender_open(int interface_index, uint8_t *memory, size_t bytes)
{
    struct xdp_sender *sender = calloc(1, sizeof *sender);
    if (!sender)
        return NULL;
    sender->memory = memory;
    sender->socket = socket(AF_XDP, SOCK_RAW | SOCK_CLOEXEC, 0);
    if (sender->socket >= 0 && set_up(sender, interface_index, bytes) == 0)
        return sender;
    xdp_sender_close(sender);
    return NULL;
}

void xdp_sender_close(struct xdp_sender *sender)
{
    if (!sender)
        return;
    if (sender->outgoing.map)
        munmap(sender->outgoing.map, sender->outgoing.map_bytes);
    if (sender->completed.map)
        munmap(sender->completed.map, sender->completed.map_bytes);
    if (sender->socket >= 0)
        close(sender->socket);
    free(sender);
}

static uint32_t untaken(const struct xdp_sender *sender)
{
    const struct queue *outgoing = &sender->outgoing;
    return *outgoing->producer - __atomic_load_n(outgoing->consumer, __ATOMIC_ACQUIRE);
}

bool xdp_sender_works(const struct xdp_sender *sender)
{
    return untaken(sender) == 0;
}

static bool nap(struct xdp_sender *sender)
{
    uint64_t now = clock_now(CLOCK_MONOTONIC);
    if (sender->next_nap > now + (uint64_t)NAPS_AT_ONCE * NAP_INTERVAL)
        return false;
    sender->next_nap = (sender->next_nap > now ? sender->next_nap : now) + NAP_INTERVAL;
    nanosleep(&(struct timespec){.tv_nsec = NAP}, NULL);
    return true;
}

/* Lengthens the queue by `added`, and makes these frames its last. The kernel reads the queue only
 * during a sendto, so frames that it has yet to take may be moved. */
static void offer(struct xdp_sender *sender, const struct iovec *frames, uint32_t count,
                  uint32_t added)
{
    struct xdp_desc *descriptors = sender->outgoing.entries;
    uint32_t first = *sender->outgoing.producer + added - count;
    for (uint32_t i = 0; i < count; i++)
        descriptors[(first + i) % XDP_MOST_FRAMES] = (struct xdp_desc){
            .addr = (uint64_t)((const uint8_t *)frames[i].iov_base - sender->memory),
            .len = (uint32_t)frames[i].iov_len,
        };
    __atomic_store_n(sender->outgoing.producer, first + count, __ATOMIC_RELEASE);
}

uint32_t xdp_send(struct xdp_sender *sender, const struct iovec *frames, uint32_t count)
{
    offer(sender, frames, count, count);

    /* Each sendto stops after 32 frames, or after a frame that was dropped. */
    uint32_t dropped = 0;
    for (uint32_t calls = 0; calls <= count && untaken(sender) > 0; calls++) {
        if (sendto(sender->socket, NULL, 0, MSG_DONTWAIT, NULL, 0) >= 0 || errno != EBUSY)
            continue;
        if (nap(sender)) {
            offer(sender, frames, count, 1); /* so the dropped frame is the next again */
            calls--;
        } else {
            dropped++;
        }
    }

    /* The kernel has copied each frame that it took, so completions can be discarded unread. */
    uint32_t completed = __atomic_load_n(sender->completed.producer, __ATOMIC_ACQUIRE);
    __atomic_store_n(sender->completed.consumer, completed, __ATOMIC_RELEASE);
    uint32_t lost = dropped + untaken(sender);
    return lost < count ? count - lost : 0;
}
