/* libFuzzer's entry. The first byte says whether the rest is a packet, a CHALLENGE or a
 * course of events. */
#include "checksum.h"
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

/* Or the fuzzer would seldom get past them. */
static void mend_checksums(uint8_t *bytes, size_t length)
{
    struct packet packet;
    if (!packet_parse(bytes, length, &packet) || !packet.segment.flags)
        return;
    uint8_t *ip = bytes + packet.ip_at;
    uint8_t *ports = bytes + packet.transport_at;
    set_tcp_checksum(ports + PORTS_BYTES, 0);
    uint16_t sum = transport_checksum(ip, PROTOCOL_TCP, ports, packet.end - packet.transport_at);
    set_tcp_checksum(ports + PORTS_BYTES, be16toh(sum));
    if (packet.tuple.version == 4) {
        set_ipv4_checksum(ip, 0);
        set_ipv4_checksum(ip, be16toh(checksum(ip, (size_t)(ports - ip))));
    }
}

static void challenge(const uint8_t *bytes, size_t length)
{
    static struct cookies cookies;
    if (length < MESSAGE_AT)
        return;
    uint8_t *frame = malloc(length);
    CHECK(frame);
    memcpy(frame, bytes, length);
    mend_checksums(frame + PACKET_AT, length - PACKET_AT);
    struct frame answer;
    struct ring link = {.capacity = 1, .frames = &answer};
    struct server server = {.link = &link, .longest_frame = FRAME_BYTES};
    cookies.server = &server;
    cookies_take(&cookies, frame, length);
    cookies.server = NULL;
    free(frame);

    const struct counters *made = &server.counters;
    CHECK(made->challenged + made->vouched + made->proofs + made->bad_proofs + made->unfit == 1);
    CHECK(ring_count(&link) == made->challenged + made->vouched);
    CHECK(ring_count(&link) == 0 || answer.length <= length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 0 && data[0] % 4 == 0)
        parse(data + 1, size - 1);
    else if (size > 0 && data[0] % 4 == 1)
        challenge(data + 1, size - 1);
    else if (size > 0)
        world_run(data + 1, size - 1, data[0] % 2, &(struct totals){0});
    return 0;
}
