#include "regexes.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdbool.h>
#include <stdlib.h>

enum { DEPTH_LIMIT = 1500 }; /* Suricata's own */

struct regex {
    pcre2_code *code;
    bool is_compiled; /* even if that failed */
};

struct regexes {
    pcre2_match_context *limits;
    pcre2_match_data *match;
    uint32_t count;
    struct regex each[];
};

struct regexes *regexes_open(uint32_t count)
{
    struct regexes *regexes = calloc(1, sizeof *regexes + count * sizeof(struct regex));
    if (!regexes)
        return NULL;
    regexes->count = count;
    regexes->limits = pcre2_match_context_create(NULL);
    regexes->match = pcre2_match_data_create(1, NULL);
    if (!regexes->limits || !regexes->match) {
        regexes_close(regexes);
        return NULL;
    }
    pcre2_set_depth_limit(regexes->limits, DEPTH_LIMIT);
    return regexes;
}

void regexes_close(struct regexes *regexes)
{
    if (!regexes)
        return;
    for (uint32_t i = 0; i < regexes->count; i++)
        pcre2_code_free(regexes->each[i].code);
    pcre2_match_context_free(regexes->limits);
    pcre2_match_data_free(regexes->match);
    free(regexes);
}

void regexes_limit(struct regexes *regexes, uint32_t match_limit)
{
    pcre2_set_match_limit(regexes->limits, match_limit);
}

/* Like Suricata, this numbers plain groups only if the expression cannot do without. */
static pcre2_code *compile(const uint8_t *pattern, size_t length, uint32_t options)
{
    int error = 0;
    size_t place = 0;
    pcre2_code *code =
        pcre2_compile(pattern, length, options | PCRE2_NO_AUTO_CAPTURE, &error, &place, NULL);
    if (!code && error == PCRE2_ERROR_BAD_SUBPATTERN_REFERENCE)
        code = pcre2_compile(pattern, length, options, &error, &place, NULL);
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE); /* if it fails, PCRE2 interprets the code */
    return code;
}

enum search regexes_search(struct regexes *regexes, const struct step *step, const uint8_t *pattern,
                           const uint8_t *bytes, struct extent *within)
{
    struct regex *regex = &regexes->each[step->regex];
    if (!regex->is_compiled)
        *regex = (struct regex){compile(pattern, step->text.count, (uint32_t)step->value), true};
    int result = pcre2_match(regex->code, bytes, within->end, within->start, 0, regexes->match,
                             regexes->limits);
    if (result < 0)
        return result == PCRE2_ERROR_NOMATCH ? SEARCH_NOTHING : SEARCH_FAILED;
    const size_t *places = pcre2_get_ovector_pointer(regexes->match);
    *within = (struct extent){places[0], places[1]};
    return SEARCH_FOUND;
}
