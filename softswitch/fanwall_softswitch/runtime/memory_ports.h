#ifndef SOFTSWITCH_MEMORY_PORTS_H
#define SOFTSWITCH_MEMORY_PORTS_H

#include "pipeline.h"

struct workload {
    size_t count;
    const u32 *ports;
    const u32 *lengths;
    u8 *data; /* the frames, end to end */
};

/* Called for each frame that leaves, with the pipeline's lock held. */
typedef void frame_listener(u32 port, const u8 *frame, size_t length);

/* Runs the frames `rounds` times, adding to sent[port] for each that leaves. `listener` may be
 * NULL. */
void pipeline_feed(struct pipeline *pipeline, const struct workload *workload, u64 rounds,
                   u64 *sent, frame_listener *listener);

#endif
