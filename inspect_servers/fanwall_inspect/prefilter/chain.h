/* Runs a rule's steps on a payload. It tries every place that Suricata would, and a few more. */
#ifndef FANWALL_CHAIN_H
#define FANWALL_CHAIN_H

#include <stdbool.h>

#include "regexes.h"

struct subject {
    const struct program *program;
    struct regexes *regexes;
    const uint8_t *bytes;
    int64_t length;
    int64_t work_left;   /* for all rules together */
    int64_t work_before; /* what was left before the present rule */
    uint32_t free_steps; /* pcre and entropy tests that the present rule may make at no charge */
    bool gave_up;
    uint64_t variables[VARIABLES];
};

static inline const void *program_at(const struct program *program, uint32_t at)
{
    return (const uint8_t *)program + at;
}

struct subject chain_subject(const struct program *program, struct regexes *regexes,
                             const uint8_t *bytes, size_t length);

/* It also returns true, and sets `gave_up`, if it cannot tell. */
bool chain_could_match(struct subject *subject, const struct rule *rule);

#endif
