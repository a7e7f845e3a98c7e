/* The rules' regular expressions, each compiled when a packet first reaches it. */
#ifndef FANWALL_REGEXES_H
#define FANWALL_REGEXES_H

#include <stddef.h>

#include "layout.h"

struct regexes;

enum search { SEARCH_NOTHING, SEARCH_FOUND, SEARCH_FAILED };

struct extent {
    size_t start;
    size_t end;
};

struct regexes *regexes_open(uint32_t count);
void regexes_close(struct regexes *regexes);

/* Sets how much backtracking makes a search fail. */
void regexes_limit(struct regexes *regexes, uint32_t match_limit);

/* Searches from `within->start` in the first `within->end` bytes, and puts a match's place there. */
enum search regexes_search(struct regexes *regexes, const struct step *step, const uint8_t *pattern,
                           const uint8_t *bytes, struct extent *within);

#endif
