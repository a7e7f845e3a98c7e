/* Batched packet I/O on one network interface. A ring belongs to one thread at a time. */
#ifndef FANWALL_RING_H
#define FANWALL_RING_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    RING_HEADROOM = 64, /* writable bytes before each received frame */
    RING_BATCH = 64,    /* the send queue flushes itself at this many frames */
};

struct ring;

struct ring_frame {
    uint8_t *data; /* the whole frame, VLAN tag included; writable */
    uint32_t length;
};

struct ring_stats {
    uint64_t received;
    uint64_t sent;
    uint64_t overflowed; /* arrived while the ring was full */
    uint64_t oversized;  /* arrived longer than the MTU allows, and could not be cut */
    uint64_t unsent;     /* too long, link down, or the device's queue was full */
    uint64_t too_long;   /* the part of `unsent` that was longer than the MTU */
    uint64_t unfinished_checksum; /* left to an offload, and neither TCP's nor UDP's */
};

/* Opens the interface in promiscuous mode, with room for at least `slots` received frames of its
 * present MTU. Frames that this machine sends out of it are not received. Returns 0 or an errno. */
int ring_open(const char *interface, uint32_t slots, struct ring **out);
void ring_close(struct ring *ring);

/* On a veth, sends through AF_XDP where the kernel can, which is cheaper. tcpdump on this end then
 * misses the frames that leave, and its queueing discipline does not see them. Call it before
 * anything is queued, in the interface's network namespace. */
void ring_use_xdp(struct ring *ring);

/* Sets SO_MARK on the frames that the ring sends, for tc to test. Returns 0 or an errno. */
int ring_mark(struct ring *ring, uint32_t mark);

/* The longest frame that fits: the MTU, an Ethernet header and two VLAN tags. */
uint32_t ring_frame_capacity(const struct ring *ring);

/* A descriptor that is readable while frames wait or are held. On POLLERR, call ring_take_error. */
int ring_fd(const struct ring *ring);

/* Clears and returns the pending errno, such as ENETDOWN. The ring resumes when the link does. */
int ring_take_error(struct ring *ring);

/* Takes up to `limit` frames, which stay valid until ring_release. They are as on a cable, even if
 * their sender left checksums and segmentation to an offload. Only cutting costs a system call. */
size_t ring_receive(struct ring *ring, struct ring_frame *frames, size_t limit);

/* When the next frame arrived, in nanoseconds of CLOCK_REALTIME, or 0 if there is none. */
uint64_t ring_next_arrival(const struct ring *ring);

/* Hands every frame taken so far back to the kernel. */
void ring_release(struct ring *ring);

/* Space for building the next outgoing frame, of ring_frame_capacity bytes. Never NULL. */
uint8_t *ring_reserve(struct ring *ring);

/* Queues the frame that was built in the reserved space. */
void ring_commit(struct ring *ring, size_t length);

/* Queues a copy of a frame. */
void ring_send(struct ring *ring, const uint8_t *frame, size_t length);

/* Sends what is queued, in order. Never blocks, and costs nothing when the queue is empty. */
void ring_flush(struct ring *ring);

/* Totals since ring_open. Makes one system call. */
struct ring_stats ring_stats(struct ring *ring);

#endif
