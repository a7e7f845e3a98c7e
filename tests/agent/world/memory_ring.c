/* The sending half of ring.h, in memory. Overfilling a ring is a failure. */
#include "world.h"

uint8_t *ring_reserve(struct ring *ring)
{
    CHECK(ring->next - ring->oldest < ring->capacity);
    return ring->frames[ring->next % ring->capacity].bytes;
}

void ring_commit(struct ring *ring, size_t length)
{
    CHECK(length <= FRAME_BYTES);
    ring->frames[ring->next++ % ring->capacity].length = (uint32_t)length;
}

void ring_send(struct ring *ring, const uint8_t *frame, size_t length)
{
    CHECK(length <= FRAME_BYTES);
    memcpy(ring_reserve(ring), frame, length);
    ring_commit(ring, length);
}

void ring_flush(struct ring *ring)
{
    ring->flushed = ring->next;
}

struct ring_stats ring_stats(struct ring *ring)
{
    return (struct ring_stats){.sent = ring->flushed};
}

struct frame *ring_pop(struct ring *ring)
{
    return ring->oldest == ring->flushed ? NULL : &ring->frames[ring->oldest++ % ring->capacity];
}
