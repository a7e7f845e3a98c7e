/* Sends prepared frames at a steady rate. */

#include "ring.h"

#include "clock.h"

enum { BURST = 32, LONGEST_CATCH_UP = 256, NANOSECONDS = 1000000000 };

static double now(void)
{
    return (double)clock_now(CLOCK_MONOTONIC) / NANOSECONDS;
}

/* Sends the frames over and over, and returns how many it sent. Each frame follows its two-byte
 * length. `rate` is in frames a second; 0 means as fast as possible. */
uint64_t blast(struct ring *ring, const uint8_t *frames, size_t size, double rate, double seconds)
{
    double due = now();
    const double end = due + seconds;
    size_t offset = 0;
    uint64_t sent = 0;
    for (; now() < end; sent += BURST) {
        for (int i = 0; i < BURST; i++) {
            size_t length = (size_t)frames[offset] << 8 | frames[offset + 1];
            ring_send(ring, frames + offset + 2, length);
            offset = offset + 2 + length == size ? 0 : offset + 2 + length;
        }
        ring_flush(ring);
        if (rate == 0)
            continue;
        /* Limit the catching up after a stall, since a long burst would overflow the device. */
        double earliest = now() - LONGEST_CATCH_UP / rate;
        due = (due < earliest ? earliest : due) + BURST / rate;
        struct timespec until = {(time_t)due, (long)((due - (double)(time_t)due) * NANOSECONDS)};
        if (due > now())
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
    }
    return sent;
}
