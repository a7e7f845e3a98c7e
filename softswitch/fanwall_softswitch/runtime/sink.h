/* What joins a compiled program to its ports, real or in memory. */
#ifndef SOFTSWITCH_SINK_H
#define SOFTSWITCH_SINK_H

#include "bits.h"
#include "ring.h"

enum {
    PORT_COUNT = 512,
    DROP_PORT = 511,
    MAX_FRAME_BYTES = 1 << 17,
    PIPELINE_BATCH = 64,
};

struct sink {
    /* Space for an outgoing frame, or NULL to drop it. */
    u8 *(*reserve)(struct sink *sink, u32 port, size_t length);
    void (*commit)(struct sink *sink, u32 port, size_t length);
};

struct pipeline;

/* No frame may be longer than MAX_FRAME_BYTES. */
typedef void process_frames(struct pipeline *pipeline, u32 port, const struct ring_frame *frames,
                            size_t count, struct sink *sink);

#endif
