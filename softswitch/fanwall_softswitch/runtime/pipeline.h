/* The state of one running program. */
#ifndef SOFTSWITCH_PIPELINE_H
#define SOFTSWITCH_PIPELINE_H

#include "sink.h"
#include "table.h"

/* As on BMv2, the upper multicast groups are the clone sessions, and a program can name them. */
enum { GROUP_COUNT = 1 << 16, FIRST_CLONE_GROUP = 1 << 15 };

struct counter {
    u64 packets;
    u64 bytes;
};

/* A two-rate, three-colour marker. */
struct meter {
    u64 configured;
    u64 refilled_at;
    struct bucket {
        u64 rate;
        u64 burst;
        u64 debt; /* millionths of a token that are missing from the burst */
    } committed, peak;
};

enum colour { GREEN, YELLOW, RED };

/* Where a control may pause to wait for a prefetch; see v1model.h. */
enum pause { NEVER, FOR_CELLS, FOR_ANY_TABLE };

/* A multicast group or clone session. Python owns the memory. */
struct replicas {
    u32 count;
    struct replica {
        u32 port;
        u32 instance;
    } each[];
};

/* The generated program.c defines this, and includes v1model.h for pipeline_process. */
extern const struct program {
    u32 table_count;
    u32 array_count;
    const struct table_shape *const *tables;
    const size_t *array_bytes; /* of each array of counters, meters or rows of registers */
} program;

process_frames pipeline_process;

struct pipeline {
    pthread_mutex_t lock; /* held for a batch of packets, or for one change */
    u64 started_at;
    u64 now; /* microseconds since started_at, read once a batch; 0 until a packet needs it */
    u64 random;
    void **arrays;
    const struct replicas *groups[GROUP_COUNT];
    u8 hash_input[2 * MAX_FRAME_BYTES];
    struct table tables[];
};

/* NULL when memory runs out. */
struct pipeline *pipeline_create(void);
void pipeline_destroy(struct pipeline *pipeline);

void *pipeline_array(struct pipeline *pipeline, u32 index);

/* Copies into the pipeline's memory, between two batches. */
void pipeline_store(struct pipeline *pipeline, void *to, const void *from, size_t bytes);
void pipeline_set_replicas(struct pipeline *pipeline, u16 group, const struct replicas *replicas);

bool has_large_table(const struct pipeline *pipeline);
u64 pipeline_now(struct pipeline *pipeline);
u64 pipeline_random(struct pipeline *pipeline, u64 low, u64 high);
enum colour meter_mark(struct pipeline *pipeline, u64 *meter_words, u64 tokens);

INLINE void count_packet(u64 *counter_words, u64 bytes)
{
    struct counter *counter = (struct counter *)counter_words;
    counter->packets++;
    counter->bytes += bytes;
}

#endif
