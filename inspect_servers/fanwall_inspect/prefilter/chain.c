#include "chain.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "bytes.h"

/* Work is counted in units of about a nanosecond, so that a verdict does not depend on the clock. */
enum {
    LEAST_WORK = 1500,
    WORK_PER_BYTE = 1,
    STEP_WORK = 10,
    COMPARE_WORK = 3,
    REGEX_WORK = 400,
    SEARCHED_PER_WORK = 32, /* bytes */
    MATCHED_PER_WORK = 4,   /* bytes, by a regular expression */
    SURICATAS_MATCH_LIMIT = 3500,
    BRIEF_MATCH_LIMIT = 100, /* which keeps a search to about what it is charged */
    ENTROPY_WORK = 1000,
    FREE_STEPS = 4,
};

/* Suricata's casts and pointers wrap for offsets far beyond this. */
enum { FARTHEST = 1 << 24, LONGEST_DIGITS = 23 };

typedef uint8_t block __attribute__((vector_size(16)));

struct subject chain_subject(const struct program *program, struct regexes *regexes,
                             const uint8_t *bytes, size_t length)
{
    int64_t work = LEAST_WORK + WORK_PER_BYTE * (int64_t)length;
    return (struct subject){program, regexes, bytes, (int64_t)length, .work_left = work};
}

static bool give_up(struct subject *subject)
{
    subject->gave_up = true;
    return true;
}

/* Returns whether the step is free, as the rule's work before it then is too. */
static bool charge_costly(struct subject *subject, int64_t work)
{
    bool is_free = subject->free_steps > 0;
    subject->free_steps -= is_free;
    subject->work_left = is_free ? subject->work_before : subject->work_left - work;
    return is_free;
}

/* The bit to set in a payload's byte before comparing it with this one of a content. */
static uint8_t case_bit(const struct step *step, uint8_t wanted)
{
    return step->flags & IS_NOCASE && wanted >= 'a' && wanted <= 'z' ? 'a' - 'A' : 0;
}

static bool is_at(struct subject *subject, const struct step *step, int64_t start)
{
    const uint8_t *text = program_at(subject->program, step->text.at);
    const uint8_t *bytes = subject->bytes + start;
    uint32_t same = 0;
    while (same < step->text.count && (bytes[same] | case_bit(step, text[same])) == text[same])
        same++;
    subject->work_left -= COMPARE_WORK + same;
    return same == step->text.count;
}

/* Where the content first starts, from `start` to `last`. Returns -1 if nowhere or out of work. */
static int64_t find(struct subject *subject, const struct step *step, int64_t start, int64_t last)
{
    const uint8_t *text = program_at(subject->program, step->text.at);
    uint8_t rare[2] = {text[step->rare[0]], text[step->rare[1]]};
    uint8_t bits[2] = {case_bit(step, rare[0]), case_bit(step, rare[1])};
    const uint8_t *bytes[2] = {subject->bytes + step->rare[0], subject->bytes + step->rare[1]};
    while (start <= last && subject->work_left > 0) {
        int64_t skipped_from = start;
        for (; start + (int64_t)sizeof(block) <= last; start += sizeof(block)) {
            block one;
            block other;
            memcpy(&one, bytes[0] + start, sizeof one);
            memcpy(&other, bytes[1] + start, sizeof other);
            block both = (block)(((one | bits[0]) == rare[0]) & ((other | bits[1]) == rare[1]));
            uint64_t halves[2];
            memcpy(halves, &both, sizeof halves);
            if (halves[0] | halves[1]) {
                start += halves[0] ? __builtin_ctzll(le64toh(halves[0])) / 8
                                   : 8 + __builtin_ctzll(le64toh(halves[1])) / 8;
                break;
            }
        }
        subject->work_left -= (start - skipped_from) / SEARCHED_PER_WORK;
        if (is_at(subject, step, start))
            return start;
        start++;
    }
    return -1;
}

static uint64_t value_of(const struct subject *subject, const struct step *step)
{
    return step->value + subject->variables[step->value_variable];
}

/* Reads a byte keyword's number at `*cursor`, and moves that past it. */
static bool read_number(const struct subject *subject, const struct step *step, int64_t *cursor,
                        uint64_t *number)
{
    if (*cursor < 0 || *cursor + step->width > subject->length)
        return false;
    const uint8_t *bytes = subject->bytes + *cursor;
    *number = 0;
    if (!step->base) {
        for (int i = 0; i < step->width; i++)
            *number = *number << 8 | bytes[step->flags & IS_LITTLE ? step->width - 1 - i : i];
        *cursor += step->width;
        return true;
    }
    char digits[LONGEST_DIGITS + 1] = {0};
    char *end = NULL;
    memcpy(digits, bytes, smaller(step->width, LONGEST_DIGITS));
    errno = 0;
    *number = strtoull(digits, &end, step->base);
    *cursor += end - digits;
    return end != digits && errno != ERANGE;
}

static uint64_t operate(uint8_t operator, uint64_t left, uint64_t right)
{
    switch (operator) {
    case OPERATOR_EQUAL:
        return left == right;
    case OPERATOR_LESS:
        return left < right;
    case OPERATOR_GREATER:
        return left > right;
    case OPERATOR_AT_MOST:
        return left <= right;
    case OPERATOR_AT_LEAST:
        return left >= right;
    case OPERATOR_AND:
        return left & right;
    case OPERATOR_XOR:
        return left ^ right;
    case OPERATOR_ADD:
        return left + right;
    case OPERATOR_SUBTRACT:
        return left - right;
    case OPERATOR_MULTIPLY:
        return left * right;
    case OPERATOR_DIVIDE:
        return right ? left / right : 0;
    case OPERATOR_SHIFT_LEFT:
        return right < 64 ? left << right : 0;
    default:
        return left >> right % 64;
    }
}

static bool has_entropy(struct subject *subject, const struct step *step)
{
    int64_t count = step->value ? (int64_t)step->value : subject->length - step->offset;
    if (count < 0 || step->offset + count > subject->length)
        return false;
    charge_costly(subject, ENTROPY_WORK + count);
    uint32_t times[UINT8_MAX + 1] = {0};
    for (int64_t i = 0; i < count; i++)
        times[subject->bytes[step->offset + i]]++;
    double bits = 0;
    for (int byte = 0; byte <= UINT8_MAX; byte++)
        if (times[byte])
            bits += times[byte] * log2((double)count / times[byte]) / (double)count;
    return operate(step->operator, (uint64_t)(1000 * bits), step->millibits);
}

/* NOLINTBEGIN(misc-no-recursion): each call is for a later step of one clause */
static bool run(struct subject *subject, const struct step *step, int64_t cursor);

static bool run_rest(struct subject *subject, const struct step *step, int64_t cursor)
{
    return step->flags & IS_LAST || run(subject, step + 1, cursor);
}

static bool run_content(struct subject *subject, const struct step *step, int64_t cursor,
                        int64_t from)
{
    uint64_t window = value_of(subject, step);
    if (step->value_variable && window > FARTHEST)
        return give_up(subject);
    int64_t end = from + (int64_t)window;
    /* Suricata takes a window that ends before the payload for one with no end. */
    int64_t last = (end < 0 || end > subject->length ? subject->length : end) - step->text.count;
    int64_t start = step->flags & IS_ENDSWITH ? subject->length - step->text.count : 0;
    start = start > from ? start : from;
    for (start = start < 0 ? 0 : start; (start = find(subject, step, start, last)) >= 0; start++) {
        if (step->flags & IS_NEGATED)
            return false;
        if (run_rest(subject, step, start + step->text.count))
            return true;
        if (!(step->flags & IS_RETRIED))
            return false;
    }
    if (subject->work_left <= 0)
        return give_up(subject);
    return step->flags & IS_NEGATED && run_rest(subject, step, cursor);
}

static bool run_pcre(struct subject *subject, const struct step *step, int64_t cursor, int64_t from)
{
    const uint8_t *pattern = program_at(subject->program, step->text.at);
    size_t length = subject->length - from;
    for (size_t start = 0; start <= length;) {
        int64_t work = REGEX_WORK + (int64_t)(length - start) / MATCHED_PER_WORK;
        regexes_limit(subject->regexes,
                      charge_costly(subject, work) ? SURICATAS_MATCH_LIMIT : BRIEF_MATCH_LIMIT);
        struct extent found = {start, length};
        enum search result =
            subject->work_left > 0
                ? regexes_search(subject->regexes, step, pattern, subject->bytes + from, &found)
                : SEARCH_FAILED;
        if (result == SEARCH_FAILED)
            return give_up(subject);
        if (step->flags & IS_NEGATED)
            return result == SEARCH_NOTHING && run_rest(subject, step, cursor);
        if (result == SEARCH_NOTHING)
            return false;
        if (run_rest(subject, step, from + (int64_t)found.end))
            return true;
        start = larger(start, found.start) + 1;
    }
    return false;
}

static bool run_byte_keyword(struct subject *subject, const struct step *step, int64_t cursor,
                             int64_t from)
{
    uint64_t number = 0;
    if (!read_number(subject, step, &from, &number))
        return false;
    if (step->op == OP_BYTE_TEST) {
        if (step->mask)
            number = (number & step->mask) >> __builtin_ctz(step->mask);
        bool holds = operate(step->operator, number, value_of(subject, step)) != 0;
        return holds != !!(step->flags & IS_NEGATED) && run_rest(subject, step, cursor);
    }
    number *= step->multiplier;
    number += (step->align - number % step->align) % step->align;
    if (step->op == OP_BYTE_MATH)
        number = operate(step->operator, number, value_of(subject, step));
    if (step->result_variable)
        subject->variables[step->result_variable] = number;
    if (step->op != OP_BYTE_JUMP)
        return run_rest(subject, step, from);

    int64_t jump = (int64_t)(number + (uint64_t)(int64_t)step->post_offset);
    if (jump < -FARTHEST)
        return give_up(subject);
    int64_t origin = step->flags & IS_FROM_END ? subject->length : from;
    origin = step->flags & IS_FROM_BEGINNING ? 0 : origin;
    return jump <= subject->length - origin &&
           run_rest(subject, step, origin + jump < 0 ? 0 : origin + jump);
}

static bool run(struct subject *subject, const struct step *step, int64_t cursor)
{
    uint64_t variable_offset = subject->variables[step->offset_variable];
    subject->work_left -= STEP_WORK;
    if (subject->work_left <= 0 || variable_offset > FARTHEST)
        return give_up(subject);
    bool is_relative = step->flags & IS_RELATIVE;
    int64_t from = (is_relative ? cursor : 0) + step->offset + (int64_t)variable_offset;
    switch (step->op) {
    case OP_CONTENT:
        return run_content(subject, step, cursor, from);
    case OP_PCRE:
        return run_pcre(subject, step, cursor, from);
    case OP_ISDATAAT: {
        /* Only when it is relative does the place just past the payload count as data. */
        bool is_data = value_of(subject, step) < (uint64_t)(subject->length - from + is_relative);
        return is_data != !!(step->flags & IS_NEGATED) && run_rest(subject, step, cursor);
    }
    case OP_ENTROPY:
        return has_entropy(subject, step) && run_rest(subject, step, cursor);
    default:
        return run_byte_keyword(subject, step, cursor, from);
    }
}
/* NOLINTEND(misc-no-recursion) */

bool chain_could_match(struct subject *subject, const struct rule *rule)
{
    /* A rule's pcre and entropy tests run last, once its contents are found. Suricata would then run
     * them too, unless the rule has conditions that the prefilter cannot test. */
    subject->free_steps = rule->is_conditional ? 0 : FREE_STEPS;
    subject->work_before = subject->work_left;
    const struct step *steps = program_at(subject->program, rule->steps.at);
    for (uint32_t i = 0; i < rule->steps.count; i++)
        if ((i == 0 || steps[i - 1].flags & IS_LAST) && !run(subject, &steps[i], 0))
            return false;
    return true;
}
