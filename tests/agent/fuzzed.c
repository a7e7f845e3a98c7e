/* libFuzzer's entry. The first byte says whether the rest is a packet or a course of events. */
#include "world.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void parse(const uint8_t *bytes, size_t length)
{
    struct packet packet;
    if (!packet_parse(bytes, length, &packet))
        return;
    CHECK(packet.ip_at < packet.transport_at && packet.end <= length);
    CHECK(packet.transport_at + packet.segment.length <= packet.end);
    (void)packet_checksums_hold(bytes, &packet);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 0 && data[0] % 4 < 2)
        parse(data + 1, size - 1);
    else if (size > 0)
        world_run(data + 1, size - 1, data[0] % 2, &(struct totals){0});
    return 0;
}
