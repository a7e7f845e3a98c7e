/* A model of prefilter.h: it suspects every content that a rule of suricatas.c matches. */
#include "world.h"

struct prefilter {
    struct world *world;
    uint64_t digest;
};

bool flow_is_pinnable(unsigned index)
{
    return index == 1;
}

bool flow_stays_home(unsigned index)
{
    return index == 2;
}

struct prefilter *prefilter_model(struct world *world, uint64_t digest)
{
    struct prefilter *prefilter = digest ? malloc(sizeof *prefilter) : NULL;
    if (prefilter)
        *prefilter = (struct prefilter){world, digest};
    return prefilter;
}

void prefilter_close(struct prefilter *prefilter)
{
    free(prefilter);
}

static enum side sender(const struct tuple *tuple)
{
    return (unsigned)(tuple->port[0] - FIRST_PORT) >= FLOWS;
}

static unsigned flow_index(const struct tuple *tuple)
{
    return (unsigned)(tuple->port[sender(tuple)] - FIRST_PORT);
}

bool prefilter_clears(struct prefilter *prefilter, const struct tuple *tuple,
                      const uint8_t *payload, size_t length)
{
    struct world *world = prefilter->world;
    unsigned index = flow_index(tuple);
    CHECK(length > 0);
    bool is_clean = payload[0] == PLAIN || payload[0] == ENCRYPTED;
    if (world->garbled || tuple->port[!sender(tuple)] != world->flows[index].epoch)
        return is_clean;
    uint64_t tag = load_bytes(payload + 1, sizeof(uint32_t));
    struct destiny *fate = &world->flows[index].fates[tag % REMEMBERED];
    CHECK(fate->from == sender(tuple) && fate->content == payload[0]);
    if (is_clean)
        fate->filtered_by = prefilter->digest;
    return is_clean;
}

bool prefilter_keeps_home(const struct prefilter *prefilter, const struct tuple *tuple)
{
    CHECK(prefilter);
    return flow_stays_home(flow_index(tuple));
}

bool prefilter_may_pin(const struct prefilter *prefilter, const struct tuple *tuple)
{
    CHECK(prefilter);
    return flow_is_pinnable(flow_index(tuple));
}
