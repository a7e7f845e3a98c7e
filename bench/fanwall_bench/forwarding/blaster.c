/* usage: blaster INTERFACE FILE PACKETS_PER_SECOND MILLISECONDS
 *
 * Sends the file's frames again and again, and prints how many it sent and in how many nanoseconds.
 * Each frame follows its length, in two bytes. A rate of 0 means as fast as it can. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>

#include "ring.h"

enum { BURST = 32, LONGEST_CATCH_UP = 256, NANOSECONDS = 1000000000 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / NANOSECONDS;
}

static void blast(struct ring *ring, const uint8_t *frames, size_t size, double rate,
                  double seconds)
{
    const double start = now();
    double due = start;
    size_t offset = 0;
    while (now() < start + seconds) {
        for (int i = 0; i < BURST; i++) {
            size_t length = (size_t)frames[offset] << 8 | frames[offset + 1];
            ring_send(ring, frames + offset + 2, length);
            offset = (offset + 2 + length) % size;
        }
        ring_flush(ring);
        if (rate == 0)
            continue;
        /* After a stall of its own it does not make up the time in one flood. */
        double earliest = now() - LONGEST_CATCH_UP / rate;
        due = (due < earliest ? earliest : due) + BURST / rate;
        struct timespec until = {(time_t)due, (long)((due - (double)(time_t)due) * NANOSECONDS)};
        if (due > now())
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    }
    struct ring_stats stats = ring_stats(ring);
    printf("%llu %.0f\n", (unsigned long long)stats.sent + stats.unsent,
           (now() - start) * NANOSECONDS);
}

int main(int count, char **arguments)
{
    struct stat about;
    int file = count == 5 ? open(arguments[2], O_RDONLY) : -1;
    if (file < 0 || fstat(file, &about)) {
        fputs("usage: blaster INTERFACE FILE PACKETS_PER_SECOND MILLISECONDS\n", stderr);
        return 1;
    }
    const void *frames = mmap(NULL, about.st_size, PROT_READ, MAP_PRIVATE | MAP_POPULATE, file, 0);
    struct ring *ring = NULL;
    int error = ring_open(arguments[1], 1, &ring);
    if (frames == MAP_FAILED || error) {
        fprintf(stderr, "cannot send %s on %s: %s\n", arguments[2], arguments[1], strerror(error));
        return 1;
    }
    blast(ring, frames, about.st_size, strtod(arguments[3], NULL),
          strtod(arguments[4], NULL) / 1000);
    ring_close(ring);
    return 0;
}
