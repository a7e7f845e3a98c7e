/* Times the prefilter with no Python in the loop: timer PROGRAM DIGEST SEGMENT_BYTES INPUT.
 * INPUT is a struct tuple and then the segments. Prints their CPU nanoseconds and their suspects. */
#include "clock.h"
#include "prefilter.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { DECIMAL = 10, MOST_BYTES = 1 << 24 };
enum { PROGRAM = 1, DIGEST, SEGMENT_BYTES, INPUT, ARGUMENTS };

int main(int count, char **arguments)
{
    static uint8_t bytes[MOST_BYTES];
    struct tuple tuple;
    FILE *input = count == ARGUMENTS ? fopen(arguments[INPUT], "rb") : NULL;
    if (!input)
        return EXIT_FAILURE;
    size_t length = fread(&tuple, sizeof tuple, 1, input) ? fread(bytes, 1, MOST_BYTES, input) : 0;
    size_t segment = strtoul(arguments[SEGMENT_BYTES], NULL, DECIMAL);
    struct prefilter *prefilter = prefilter_open(open(arguments[PROGRAM], O_RDONLY),
                                                 strtoull(arguments[DIGEST], NULL, DECIMAL));
    if (fclose(input) || !prefilter || !length || !segment)
        return EXIT_FAILURE;

    /* The first pass unpacks the scanners and compiles the regular expressions that it needs. */
    uint64_t start = 0;
    size_t suspects = 0;
    for (int pass = 0; pass < 2; pass++) {
        start = clock_now(CLOCK_THREAD_CPUTIME_ID);
        suspects = 0;
        for (size_t at = 0; at + segment <= length; at += segment)
            suspects += !prefilter_clears(prefilter, &tuple, bytes + at, segment);
    }
    printf("%" PRIu64 " %zu\n", clock_now(CLOCK_THREAD_CPUTIME_ID) - start, suspects);
    prefilter_close(prefilter);
    return EXIT_SUCCESS;
}
