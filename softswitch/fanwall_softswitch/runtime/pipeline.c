#include "pipeline.h"

#include <stdlib.h>

#include "clock.h"

enum { MILLION = 1000000 };

static u64 microseconds(void)
{
    return clock_now(CLOCK_MONOTONIC) / 1000;
}

struct pipeline *pipeline_create(void)
{
    struct pipeline *pipeline =
        calloc(1, sizeof *pipeline + sizeof(struct table) * program.table_count);
    if (!pipeline)
        return NULL;
    pthread_mutex_init(&pipeline->lock, NULL);
    pipeline->random = pipeline->started_at = microseconds() - 1;
    pipeline->arrays = calloc(program.array_count + 1, sizeof(void *));
    bool whole = pipeline->arrays != NULL;
    for (u32 i = 0; whole && i < program.array_count; i++) {
        pipeline->arrays[i] = reserve_memory(program.array_bytes[i]);
        whole = pipeline->arrays[i] != NULL;
    }
    for (u32 i = 0; whole && i < program.table_count; i++)
        whole = table_open(&pipeline->tables[i], program.tables[i], &pipeline->lock);
    if (whole)
        return pipeline;
    pipeline_destroy(pipeline);
    return NULL;
}

void pipeline_destroy(struct pipeline *pipeline)
{
    for (u32 i = 0; i < program.table_count; i++)
        table_close(&pipeline->tables[i]);
    for (u32 i = 0; pipeline->arrays && i < program.array_count; i++)
        release_memory(pipeline->arrays[i], program.array_bytes[i]);
    pthread_mutex_destroy(&pipeline->lock);
    free(pipeline->arrays);
    free(pipeline);
}

void *pipeline_array(struct pipeline *pipeline, u32 index)
{
    return pipeline->arrays[index];
}

void pipeline_store(struct pipeline *pipeline, void *to, const void *from, size_t bytes)
{
    pthread_mutex_lock(&pipeline->lock);
    memcpy(to, from, bytes);
    pthread_mutex_unlock(&pipeline->lock);
}

void pipeline_set_replicas(struct pipeline *pipeline, u16 group, const struct replicas *replicas)
{
    pthread_mutex_lock(&pipeline->lock);
    pipeline->groups[group] = replicas;
    pthread_mutex_unlock(&pipeline->lock);
}

bool has_large_table(const struct pipeline *pipeline)
{
    for (u32 i = 0; i < program.table_count; i++)
        if (program.tables[i]->kind == TABLE_HASHED && is_large(&pipeline->tables[i]))
            return true;
    return false;
}

u64 pipeline_now(struct pipeline *pipeline)
{
    if (pipeline->now == 0)
        pipeline->now = microseconds() - pipeline->started_at;
    return pipeline->now;
}

/* SplitMix64. */
u64 pipeline_random(struct pipeline *pipeline, u64 low, u64 high)
{
    u64 bits = pipeline->random += GOLDEN_RATIO;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return low + (u64)((bits ^ bits >> 31) * ((u128)(high - low) + 1) >> 64);
}

static void refill(struct bucket *bucket, u64 elapsed)
{
    u128 earned = (u128)elapsed * bucket->rate;
    bucket->debt = earned < bucket->debt ? bucket->debt - (u64)earned : 0;
}

static bool take(struct bucket *bucket, u64 tokens)
{
    u64 debt = bucket->debt + tokens * MILLION;
    if (debt > bucket->burst * MILLION)
        return false;
    bucket->debt = debt;
    return true;
}

enum colour meter_mark(struct pipeline *pipeline, u64 *meter_words, u64 tokens)
{
    struct meter *meter = (struct meter *)meter_words;
    if (!meter->configured)
        return GREEN;
    u64 elapsed = pipeline_now(pipeline) - meter->refilled_at;
    meter->refilled_at += elapsed;
    refill(&meter->peak, elapsed);
    refill(&meter->committed, elapsed);
    if (!take(&meter->peak, tokens))
        return RED;
    return take(&meter->committed, tokens) ? GREEN : YELLOW;
}
