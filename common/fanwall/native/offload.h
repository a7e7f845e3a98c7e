/* Does the work that a sender left to its NIC, where a veth or a hypervisor has passed it on
 * undone: TCP's and UDP's checksums and segmentation. The results are those of Linux's own GSO. */
#ifndef FANWALL_OFFLOAD_H
#define FANWALL_OFFLOAD_H

#include <linux/virtio_net.h>
#include <stdbool.h>
#include <stdint.h>

/* A frame that is being cut into segments. Offsets count from its start. */
struct segmenter {
    const uint8_t *frame;
    uint32_t length;
    uint32_t network;
    uint32_t transport;
    uint32_t payload;
    uint32_t segment_bytes; /* of payload */
    uint32_t next;          /* the first byte that no segment has had yet */
    bool is_ipv6;
    bool is_tcp;
};

/* Returns false, and changes nothing, unless the checksum is TCP's or UDP's. */
bool offload_finish_checksum(uint8_t *frame, uint32_t length, const struct virtio_net_hdr *undone);

/* Returns false unless the frame is plain TCP or UDP whose segments fit in `capacity` bytes.
 * The frame must stay in place until its last segment is made. */
bool segmenter_start(struct segmenter *segmenter, const uint8_t *frame, uint32_t length,
                     const struct virtio_net_hdr *undone, uint32_t capacity);

static inline bool segmenter_has_more(const struct segmenter *segmenter)
{
    return segmenter->next < segmenter->length;
}

/* Writes the next segment, as a whole frame, and returns its length. */
uint32_t segmenter_next(struct segmenter *segmenter, uint8_t *out);

#endif
