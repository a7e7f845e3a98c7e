/* A libFuzzer harness for a translated program and the runtime. The first byte says what the input
 * is: frames for a port, a WriteRequest or a ReadRequest. SETUP is the WriteRequest to start with.
 */
#include <stdlib.h>

#include "memory_ports.h"
#include "p4runtime.h"
#include "setup.h"

enum { WRITE = 0, READ = 1, FRAMES_AT_ONCE = 3, INPUTS_PER_PIPELINE = 20000, MAX_RESPONSES = 4 };

static struct pipeline *pipeline;
static struct replicas *replicas;

static void ignore_update(size_t position, const struct problem *problem)
{
    (void)position;
    (void)problem;
}

static void start_afresh(void)
{
    if (pipeline)
        pipeline_destroy(pipeline);
    pipeline = pipeline_create();
    if (!replicas) {
        replicas = calloc(1, sizeof *replicas + 2 * sizeof(struct replica));
        replicas->count = 2;
        replicas->each[1] = (struct replica){.port = 510, .instance = 1};
    }
    for (u16 id = 1; id < 1024; id++) {
        pipeline_set_replicas(pipeline, id, replicas);
        pipeline_set_replicas(pipeline, FIRST_CLONE_GROUP + id, replicas);
    }
    pipeline_write(pipeline, SETUP, sizeof SETUP, ignore_update);
}

static void read_some(const u8 *request, size_t length)
{
    static struct writer response;
    struct reading reading = {.request = request, .request_length = length};
    for (int i = 0; i < MAX_RESPONSES && reading.offset < length; i++) {
        response.length = response.full = 0;
        if (pipeline_read(pipeline, &reading, &response))
            return;
    }
}

/* Copies of one frame are staggered. The last ends where its allocation does. */
static void feed(u32 port, const u8 *frame, size_t length)
{
    static u64 sent[PORT_COUNT];
    u32 ports[FRAMES_AT_ONCE];
    u32 lengths[FRAMES_AT_ONCE];
    struct workload workload = {1 + length % FRAMES_AT_ONCE, ports, lengths, NULL};
    workload.data = malloc(workload.count * length);
    for (size_t i = 0; i < workload.count; i++) {
        ports[i] = port;
        lengths[i] = (u32)length;
        memcpy(workload.data + i * length, frame, length);
    }
    pipeline_feed(pipeline, &workload, 1, sent, NULL);
    free(workload.data);
}

int LLVMFuzzerTestOneInput(const u8 *input, size_t length)
{
    static u64 inputs;
    if (inputs++ % INPUTS_PER_PIPELINE == 0)
        start_afresh();
    if (length == 0)
        return 0;
    if (input[0] == WRITE)
        pipeline_write(pipeline, input + 1, length - 1, ignore_update);
    else if (input[0] == READ)
        read_some(input + 1, length - 1);
    else
        feed(input[0] == 0xff ? 510 : input[0] - 1, input + 1, length - 1);
    return 0;
}
