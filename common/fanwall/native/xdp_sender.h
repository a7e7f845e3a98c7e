/* Sends frames out of a veth through AF_XDP. That costs the kernel less than a packet socket does,
 * and the processes that the frames wake cannot preempt the sender in the middle of a batch. */
#ifndef FANWALL_XDP_SENDER_H
#define FANWALL_XDP_SENDER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

enum {
    XDP_CHUNK_BYTES = 4096, /* no frame in memory may cross a multiple of this */
    XDP_MOST_FRAMES = 64,   /* in one call of xdp_send */
};

struct xdp_sender;

/* All frames must lie in `memory`, which is whole pages. Returns NULL if the kernel refuses. */
struct xdp_sender *xdp_sender_open(int interface_index, uint8_t *memory, size_t bytes);
void xdp_sender_close(struct xdp_sender *sender);

/* False once the kernel has refused frames, as it does while the link is down. The stale frames
 * would leave with the next batch, so the sender must not be used again. */
bool xdp_sender_works(const struct xdp_sender *sender);

/* Sends in order, and returns how many were not dropped. Their memory is free again on return. */
uint32_t xdp_send(struct xdp_sender *sender, const struct iovec *frames, uint32_t count);

#endif
