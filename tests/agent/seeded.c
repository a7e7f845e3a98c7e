/* Runs the world from seeds FIRST to LAST, and prints what the agents did in all, as JSON. */
#include <inttypes.h>

#include "world.h"

enum { CHOICES = 40000 };

static const char *const MESSAGES[KINDS] = {
    [KIND_SET_FLAGS] = "SET_FLAGS", [KIND_HEARTBEAT] = "HEARTBEAT", [KIND_ROSTER] = "ROSTER",
    [KIND_RECORDS] = "RECORDS",     [KIND_FORWARD] = "FORWARD",     [KIND_DONE] = "DONE",
    [KIND_ANSWER] = "ANSWER",       [KIND_GO] = "GO",               [KIND_ORDER] = "ORDER",
    [KIND_RECALL] = "RECALL",       [KIND_ASK] = "ASK",
};

static const char *const STATES[MERGE_STATES] = {
    "UNSYNCED", "SYNCING", "IN_ORDER", "WAITING", "ASKING", "SKIPPING",
};

#define PRINT(from, name) printf("\"" #name "\": %" PRIu64 ", ", (from).name)

static void print_totals(const struct totals *totals)
{
    printf("{\"common\": {");
    PRINT(totals->counters, released);
    PRINT(totals->counters, dropped);
    PRINT(totals->counters, spread);
    PRINT(totals->counters, adopted);
    PRINT(totals->counters, suspect);
    PRINT(totals->counters, cleared);
    PRINT(*totals, cleared_at_home);
    PRINT(*totals, dense);
    PRINT(totals->counters, late);
    PRINT(totals->counters, offloaded);
    PRINT(totals->counters, abandoned);
    PRINT(*totals, second_worker_releases);
    for (unsigned kind = 0; kind < KINDS; kind++)
        if (MESSAGES[kind])
            printf("\"%s\": %" PRIu64 ", ", MESSAGES[kind], totals->sent[kind]);
    printf("\"spared\": %" PRIu64 "}, \"rare\": {", totals->spared);

    PRINT(*totals, unfiltered);
    PRINT(*totals, fences);
    PRINT(*totals, moves);
    PRINT(*totals, give_ups);
    for (unsigned kind = 0; kind < KINDS; kind++) {
        if (MESSAGES[kind])
            printf("\"%s lost\": %" PRIu64 ", \"%s doubled\": %" PRIu64 ", ", MESSAGES[kind],
                   totals->lost[kind], MESSAGES[kind], totals->doubled[kind]);
        if (kind >= KIND_RECORDS)
            printf("\"fault at %s\": %" PRIu64 ", ", MESSAGES[kind], totals->trapped[kind]);
    }
    for (unsigned state = 0; state < MERGE_STATES; state++)
        printf("\"merge %s\": %" PRIu64 ", ", STATES[state], totals->merge_states[state]);
    printf("\"helper_lost\": %" PRIu64 "}}\n", totals->counters.causes[CAUSE_HELPER_LOST]);
}

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    static uint8_t choices[CHOICES];
    struct totals totals = {0};
    unsigned last = (unsigned)strtoul(argv[2], NULL, 10);
    for (unsigned seed = (unsigned)strtoul(argv[1], NULL, 10); seed <= last; seed++) {
        (void)fprintf(stderr, "seed %u\n", seed);
        unsigned state = seed;
        for (size_t i = 0; i < CHOICES; i++)
            choices[i] = (uint8_t)(rand_r(&state) >> 8);
        world_run(choices, CHOICES, seed % 8 == 0, &totals);
    }
    print_totals(&totals);
    return 0;
}
