#include "server.h"

/* Suricata looks for headers inside a tunnel or a fragment too, so there any byte counts. */
static bool bears_mark(const struct server *server, const uint8_t *bytes,
                       const struct packet *packet)
{
    size_t from = packet->ordinary ? packet->transport_at + TCP_HEADER_BYTES : packet->ip_at;
    size_t to = packet->ordinary ? packet_payload_at(packet) : packet->end;
    return to >= from + SECRET_BYTES &&
           memmem(bytes + from, to - from, server->secret, SECRET_BYTES) != NULL;
}

enum cause server_parse(const struct server *server, const uint8_t *bytes, size_t length,
                        struct packet *out)
{
    if (PACKET_AT + length > server->longest_frame)
        return CAUSE_OVERSIZE;
    if (!packet_parse(bytes, length, out))
        return CAUSE_MALFORMED;
    if (!packet_checksums_hold(bytes, out))
        return CAUSE_BAD_CHECKSUM;
    return bears_mark(server, bytes, out) ? CAUSE_PROBE_MARK : CAUSE_NONE;
}

enum verdict server_prefilter(const struct server *server, const struct tuple *session,
                              enum side from, const uint8_t *payload, size_t length)
{
    struct tuple tuple = from == CLIENT ? *session : tuple_reversed(session);
    return prefilter_clears(server->prefilter, &tuple, payload, length) ? VERDICT_CLEAN
                                                                        : VERDICT_SUSPECT;
}
