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
                              const uint8_t *frame, size_t payload_at, size_t length)
{
    enum side from = shim_reply(frame + SHIM_AT);
    const uint8_t *payload = frame + payload_at;
    /* Only the home knows whether the profile has domains, which a new request could evade. */
    if (shim_profile(frame + SHIM_AT) && from == CLIENT && starts_request(payload, length, true))
        return VERDICT_SUSPECT;
    struct tuple tuple = from == CLIENT ? *session : tuple_reversed(session);
    return prefilter_clears(server->prefilter, &tuple, payload, length) ? VERDICT_CLEAN
                                                                        : VERDICT_SUSPECT;
}
