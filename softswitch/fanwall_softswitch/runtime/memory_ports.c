/* Ports in memory, for tests and for timing a program without the kernel. */
#include "memory_ports.h"

struct memory_sink {
    struct sink sink;
    frame_listener *listener;
    u64 *sent;
    u8 frame[2 * MAX_FRAME_BYTES];
};

static u8 *reserve(struct sink *sink, u32 port, size_t length)
{
    struct memory_sink *memory = (struct memory_sink *)sink;
    return port < PORT_COUNT && length <= sizeof memory->frame ? memory->frame : NULL;
}

static void commit(struct sink *sink, u32 port, size_t length)
{
    struct memory_sink *memory = (struct memory_sink *)sink;
    memory->sent[port]++;
    if (memory->listener)
        memory->listener(port, memory->frame, length);
}

void pipeline_feed(struct pipeline *pipeline, const struct workload *workload, u64 rounds,
                   u64 *sent, frame_listener *listener)
{
    struct memory_sink memory;
    memory.sink = (struct sink){reserve, commit};
    memory.listener = listener;
    memory.sent = sent;
    for (u64 round = 0; round < rounds; round++) {
        u8 *data = workload->data;
        for (size_t next = 0; next < workload->count;) {
            struct ring_frame batch[PIPELINE_BATCH];
            u32 port = workload->ports[next];
            size_t size = 0;
            while (size < PIPELINE_BATCH && next < workload->count &&
                   workload->ports[next] == port) {
                batch[size] =
                    (struct ring_frame){.data = data, .length = workload->lengths[next++]};
                __builtin_prefetch(data); /* as ring_receive does */
                data += batch[size++].length;
            }
            pipeline_process(pipeline, port, batch, size, &memory.sink);
        }
    }
}
