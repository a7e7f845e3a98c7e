/* Sends prepared frames, or forged SYNs, at a steady rate. */

#include <stdlib.h>
#include <string.h>

#include "ring.h"

#include "clock.h"

enum { BURST = 32, LONGEST_CATCH_UP = 256, NANOSECONDS = 1000000000 };

static double now(void)
{
    return (double)clock_now(CLOCK_MONOTONIC) / NANOSECONDS;
}

static void wait_until(double due)
{
    struct timespec until = {(time_t)due, (long)((due - (double)(time_t)due) * NANOSECONDS)};
    if (due > now())
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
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
        wait_until(due);
    }
    return sent;
}

/* Adds to the 16 bits at `at`, modulo 65,535 as the Internet checksum does. */
static void add(uint8_t *at, uint16_t value)
{
    uint32_t sum = (uint32_t)(at[0] << 8 | at[1]) + value;
    sum += sum >> 16;
    at[0] = (uint8_t)(sum >> 8);
    at[1] = (uint8_t)sum;
}

/* Sends a SYN from random ports and with a random last 16 bits of its source, until `*stop` or for
 * `seconds`. It catches up after any stall, as a flood from many machines does not pause. */
uint64_t forge(struct ring *ring, const uint8_t *syn, size_t length, double rate, double seconds,
               const volatile bool *stop)
{
    enum { IP_AT = 14, ID_AT = 18, SEQ_IN_TCP = 4 };
    const bool is_ipv4 = syn[IP_AT] >> 4 == 4;
    const size_t host_at = IP_AT + (is_ipv4 ? 14 : 22);
    const size_t tcp_at = IP_AT + (is_ipv4 ? 20 : 40);
    const double start = now();
    uint64_t sent = 0;
    for (; !*stop && now() < start + seconds; sent += BURST) {
        for (int i = 0; i < BURST; i++) {
            uint8_t *frame = memcpy(ring_reserve(ring), syn, length);
            uint16_t host = (uint16_t)mrand48();
            uint16_t port = (uint16_t)mrand48();
            /* What one field gains another loses, so the checksums stay right. */
            add(frame + host_at, host);
            if (is_ipv4)
                add(frame + ID_AT, (uint16_t)~host);
            add(frame + tcp_at + SEQ_IN_TCP, (uint16_t)~host);
            add(frame + tcp_at, port);
            add(frame + tcp_at + SEQ_IN_TCP + 2, (uint16_t)~port);
            ring_commit(ring, length);
        }
        ring_flush(ring);
        if (rate != 0)
            wait_until(start + (double)(sent + BURST) / rate);
    }
    return sent;
}
