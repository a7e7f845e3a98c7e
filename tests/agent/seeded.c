/* Runs the world from seeds FIRST to LAST, and prints what the agents did in all, as JSON. */
#include <inttypes.h>

#include "world.h"

enum { CHOICES = 40000 };

int main(int argc, char **argv)
{
    CHECK(argc == 3);
    static uint8_t choices[CHOICES];
    struct counters totals = {0};
    unsigned last = (unsigned)strtoul(argv[2], NULL, 10);
    for (unsigned seed = (unsigned)strtoul(argv[1], NULL, 10); seed <= last; seed++) {
        (void)fprintf(stderr, "seed %u\n", seed);
        unsigned state = seed;
        for (size_t i = 0; i < CHOICES; i++)
            choices[i] = (uint8_t)(rand_r(&state) >> 8);
        world_run(choices, CHOICES, seed % 8 == 0, &totals);
    }
    printf("{\"released\": %" PRIu64 ", \"dropped\": %" PRIu64 ", \"spread\": %" PRIu64
           ", \"adopted\": %" PRIu64 ", \"suspect\": %" PRIu64 ", \"late\": %" PRIu64
           ", \"spared\": %" PRIu64 "}\n",
           totals.released, totals.dropped, totals.spread, totals.adopted, totals.suspect,
           totals.late, world_spared);
    return 0;
}
