#include "drop_log.h"

#include <stddef.h>
#include <stdlib.h>
#include <unistd.h>

enum { MAC_TEXT = sizeof "02:00:00:00:00:00" - 1, SERIAL_TEXT_AT = sizeof "02:00:" - 1 };

static const struct {
    const char *reason;
    enum cause cause;
} REASONS[] = {
    {"rules\"", CAUSE_SIGNATURE},
    {"threshold detection_filter\"", CAUSE_SIGNATURE},
    {"flow drop\"", CAUSE_BLOCKED_EARLIER},
    {"exception policy flow drop\"", CAUSE_BLOCKED_EARLIER},
    {"applayer error\"", CAUSE_PARSER_ERROR},
    {"flow memcap\"", CAUSE_FLOW_MEMCAP},
    {"stream memcap\"", CAUSE_STREAM_MEMCAP},
    {"stream reassembly\"", CAUSE_REASSEMBLY_MEMCAP},
    {"defrag memcap\"", CAUSE_DEFRAG_MEMCAP},
    {"stream error\"", CAUSE_STREAM_ERROR},
    {"stream urgent\"", CAUSE_STREAM_ERROR},
    {"stream midstream\"", CAUSE_FORGOTTEN},
};

/* The text after `key`, or "". JSON escapes quotes in strings, so no value can imitate a key. */
static const char *value(const char *line, const char *key)
{
    const char *found = strstr(line, key);
    return found ? found + strlen(key) : "";
}

static uint32_t number(const char *line, const char *key)
{
    return (uint32_t)strtoul(value(line, key), NULL, 10);
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

static enum cause cause_of(const char *reason)
{
    for (size_t i = 0; i < sizeof REASONS / sizeof *REASONS; i++)
        if (starts_with(reason, REASONS[i].reason))
            return REASONS[i].cause;
    return CAUSE_SURICATA_OTHER;
}

static uint32_t serial_of(const char *mac)
{
    uint32_t serial = 0;
    for (size_t at = SERIAL_TEXT_AT; at < MAC_TEXT; at += sizeof "00:" - 1)
        serial = serial << 8 | (uint8_t)strtoul(mac + at, NULL, 16);
    return serial;
}

/* Where a record belongs, or NULL if it is of a tunnel's contents or of no frame at all. */
static struct sighting *sighting_for(struct drop_log *log, uint32_t worker, const char *line)
{
    const char *source = value(line, "\"pkt_src\":\"");
    const char *mac = value(line, "\"dest_mac\":\"");
    struct sighting *reassembled = &log->reassembled[worker];
    if (starts_with(source, "defrag")) {
        if (!reassembled->is_filed)
            memset(reassembled, 0, offsetof(struct sighting, alerts));
        reassembled->is_filed = true;
        return reassembled;
    }
    if (!starts_with(source, "wire") || strnlen(mac, MAC_TEXT) < MAC_TEXT)
        return NULL;
    uint32_t serial = serial_of(mac);
    struct sighting *sighting = &log->sightings[worker][serial % SIGHTINGS];
    if (reassembled->is_filed)
        *sighting = *reassembled;
    else if (!sighting->is_filed || sighting->serial != serial)
        memset(sighting, 0, offsetof(struct sighting, alerts));
    reassembled->is_filed = false;
    sighting->serial = serial;
    sighting->is_filed = true;
    return sighting;
}

static void take_sighting(struct sighting *sighting, const char *line)
{
    if (!sighting)
        return;
    const char *action = value(line, "\"alert\":{\"action\":\"");
    if (*action)
        sighting_take_alert(sighting, (struct alert){
            .signature = number(action, "\"signature_id\":"),
            .severity = (uint8_t)number(action, "\"severity\":"),
            .drops = starts_with(action, "blocked"),
        });
    else
        sighting_take_variables(sighting, value(line, "\"pktvars\":["));
}

void drop_log_take(struct drop_log *log, const char *line)
{
    uint32_t worker = number(line, "\"in_iface\":\"home");
    if (worker >= MAX_WORKERS)
        return;
    const char *type = value(line, "\"event_type\":\"");
    if (starts_with(type, "metadata") || starts_with(type, "alert")) {
        take_sighting(sighting_for(log, worker, line), line);
        return;
    }
    const char *source = value(line, "\"pkt_src\":\"");
    const char *reason = value(line, "\"reason\":\"");
    struct drop_record record = {
        .cause = cause_of(reason),
        .signature = number(line, "\"signature_id\":"),
    };
    if (strstr(line, "\"proto\":\"TCP\"")) {
        record.ports[0] = (uint16_t)number(line, "\"src_port\":");
        record.ports[1] = (uint16_t)number(line, "\"dest_port\":");
    }

    /* Suricata logs a reassembled datagram or a tunnel's contents before the frame that carried
     * it. */
    struct drop_record *inner = &log->inner[worker];
    if (!starts_with(source, "wire")) {
        record.tunnelled = !starts_with(source, "defrag");
        if (*reason && !inner->cause)
            *inner = record;
        return;
    }
    if (inner->cause && starts_with(reason, "tunnel packet drop"))
        record = *inner;
    inner->cause = CAUSE_NONE;

    const char *mac = value(line, "\"dest_mac\":\"");
    if (strnlen(mac, MAC_TEXT) == MAC_TEXT) {
        record.serial = serial_of(mac);
        log->records[worker][record.serial % TICKETS] = record;
    }
}

/* Takes the whole lines, and returns where the rest starts. */
static char *take_lines(struct drop_log *log)
{
    char *line = log->text;
    for (char *end = NULL; (end = memchr(line, '\n', (size_t)(log->text + log->pending - line)));) {
        *end = '\0';
        drop_log_take(log, line);
        line = end + 1;
    }
    return line;
}

static void read_pipe(struct drop_log *log, int pipe)
{
    for (;;) {
        size_t room = sizeof log->text - log->pending;
        ssize_t count = read(pipe, log->text + log->pending, room);
        if (count <= 0)
            return;
        log->pending += (size_t)count;
        const char *rest = take_lines(log);
        log->pending -= (size_t)(rest - log->text);
        memmove(log->text, rest, log->pending);
        if (log->pending == sizeof log->text)
            log->pending = 0; /* no record is this long */
        if ((size_t)count < room)
            return;
    }
}

static void lock(const struct drop_reader *reader, int command)
{
    if (reader->shared && lockf(reader->pipe, command, 0) != 0)
        abort();
}

void drop_log_read(const struct drop_reader *reader)
{
    lock(reader, F_LOCK);
    read_pipe(reader->log, reader->pipe);
    lock(reader, F_ULOCK);
}

const struct sighting *drop_log_sighting(const struct drop_reader *reader, uint32_t serial)
{
    static const struct sighting nothing;
    const struct sighting *filed = &reader->log->sightings[reader->worker][serial % SIGHTINGS];
    return filed->is_filed && filed->serial == serial ? filed : &nothing;
}

struct drop_record drop_log_find(const struct drop_reader *reader, uint32_t serial)
{
    const struct drop_record *filed = &reader->log->records[reader->worker][serial % TICKETS];
    lock(reader, F_LOCK);
    if (!filed->cause || filed->serial != serial)
        read_pipe(reader->log, reader->pipe);
    struct drop_record record = *filed;
    lock(reader, F_ULOCK);
    bool found = record.cause && record.serial == serial;
    return found ? record : (struct drop_record){.cause = CAUSE_SURICATA_LOST};
}
