#include "names.h"

enum { KEPT_FOR_REFUSALS = NAME_QUEUE_BYTES / 2, LONGEST_BODY = 1400 };

void names_add(struct names *names, struct server *server, uint8_t *header, const char *domain)
{
    size_t length = strnlen(domain, UINT8_MAX);
    size_t room = NAME_QUEUE_BYTES - (name_refusal(header) ? 0 : KEPT_FOR_REFUSALS);
    if (names->length + NAME_BYTES + length > room) {
        server->counters.names_lost++;
        return;
    }
    set_name_length(header, (uint8_t)length);
    memcpy(mempcpy(names->queue + names->length, header, NAME_BYTES), domain, length);
    names->length += NAME_BYTES + length;
}

void names_send(struct names *names, struct server *server, unsigned frames)
{
    size_t room = smaller(server->longest_frame - MESSAGE_AT, LONGEST_BODY) - REPORTS_BYTES;
    size_t sent = 0;
    for (unsigned frame = 0; frame < frames && sent < names->length; frame++) {
        size_t length = 0;
        uint8_t count = 0;
        for (; sent + length < names->length; count++) {
            size_t next = (size_t)NAME_BYTES + name_length(names->queue + sent + length);
            if (length + next > room)
                break;
            length += next;
        }
        uint8_t *body = message_body(message_begin(server, KIND_HEARTBEAT, REPORTS_BYTES));
        set_reports_topic(body, TOPIC_NAMES);
        set_reports_count(body, count);
        memcpy(body + REPORTS_BYTES, names->queue + sent, length);
        message_send(server, REPORTS_BYTES + length);
        sent += length;
    }
    names->length -= sent;
    memmove(names->queue, names->queue + sent, names->length);
}
