/* Sends frames out of a veth through AF_XDP. The kernel does less for each than on a packet socket,
 * and does not give the core away between them to each process that they wake. */
#ifndef FANWALL_XDP_SENDER_H
#define FANWALL_XDP_SENDER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/uio.h>

enum {
    XDP_CHUNK_BYTES = 4096, /* no frame may cross a multiple of this */
    XDP_MOST_FRAMES = 64,   /* in one call */
};

struct xdp_sender;

/* Frames will lie in `memory`, which is whole pages. NULL if the kernel will not have it. */
struct xdp_sender *xdp_sender_open(int interface_index, uint8_t *memory, size_t bytes);
void xdp_sender_close(struct xdp_sender *sender);

/* False once the kernel has refused to take frames, as it does while the link is down. Those would
 * leave, long out of date, with the next, so the sender is of no more use. */
bool xdp_sender_works(const struct xdp_sender *sender);

/* Sends in order, and returns how many were not dropped. Their memory is free again on return. */
uint32_t xdp_send(struct xdp_sender *sender, const struct iovec *frames, uint32_t count);

#endif
