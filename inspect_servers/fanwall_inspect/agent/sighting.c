#include "sighting.h"

#include <ctype.h>

enum { SHORTEST_METHOD = 3, LONGEST_METHOD = 20, LONG_LINE = 400 };

static const char *const APPLICATIONS[] = APPLICATION_NAMES;

struct span {
    const char *start;
    const char *end;
};

static bool is(struct span span, const char *word)
{
    size_t length = (size_t)(span.end - span.start);
    return strlen(word) == length && memcmp(span.start, word, length) == 0;
}

static const char *find(struct span span, char wanted)
{
    const char *found = memchr(span.start, wanted, (size_t)(span.end - span.start));
    return found ? found : span.end;
}

/* The JSON string whose contents start at `start`, with its escapes left in. */
static struct span string_at(const char *start)
{
    const char *end = start;
    while (*end && *end != '"')
        end += end[0] == '\\' && end[1] ? 2 : 1;
    return (struct span){start, end};
}

static void add_name(struct sighting *sighting, struct span name)
{
    while (name.end > name.start && (name.end[-1] == '.' || name.end[-1] == ' '))
        name.end--;
    /* Lists go by a name's end, and hold nothing longer than this. */
    size_t length = smaller((size_t)(name.end - name.start), LONGEST_NAME + 2);
    if (sighting->name_bytes + length >= NAME_ROOM) {
        sighting->overflowed = true;
        return;
    }
    char *copy = sighting->names + sighting->name_bytes;
    for (size_t i = 0; i < length; i++)
        copy[i] = (char)tolower((unsigned char)(name.end - length)[i]);
    copy[length] = '\0';
    /* A burst of requests is mostly for one host. */
    if (sighting->name_bytes == 0 || strcmp(copy, sighting->names) != 0)
        sighting->name_bytes += (uint16_t)(length + 1);
}

/* Suricata joins repeated Host headers with commas. */
static void add_hosts(struct sighting *sighting, struct span rest)
{
    while (rest.start < rest.end) {
        struct span host = {rest.start, find(rest, ',')};
        rest.start = host.end + (host.end < rest.end);
        while (host.start < host.end && *host.start == ' ')
            host.start++;
        const char *at = find(host, '@');
        host.start = at < host.end ? at + 1 : host.start;
        bool is_ipv6 = host.start < host.end && *host.start == '[';
        host.start += is_ipv6;
        host.end = find(host, is_ipv6 ? ']' : ':');
        add_name(sighting, host);
    }
}

static void take_variable(struct sighting *sighting, struct span key, struct span value)
{
    sighting->has_variables |= !is(key, "fragment");
    if (is(key, "host") || is(key, "name")) {
        sighting->named++;
        (is(key, "host") ? add_hosts : add_name)(sighting, value);
    } else if (is(key, "head")) {
        sighting->heads++;
    } else if (is(key, "query")) {
        /* Suricata names a flow's protocol once, but a UDP flow can outlast several sessions. */
        sighting->application = APPLICATION_DNS;
        sighting->heads++;
    } else if (is(key, "request")) {
        sighting->requests++;
    } else {
        for (size_t i = 1; i < sizeof APPLICATIONS / sizeof *APPLICATIONS; i++)
            if (!sighting->application && is(key, APPLICATIONS[i]))
                sighting->application = (uint8_t)i;
    }
}

static bool skip(const char **text, const char *expected)
{
    size_t length = strlen(expected);
    bool found = strncmp(*text, expected, length) == 0;
    *text += found ? length : 0;
    return found;
}

void sighting_take_variables(struct sighting *sighting, const char *text)
{
    while (skip(&text, "{\"")) {
        bool is_ours = skip(&text, SIGHTING_PREFIX);
        struct span key = string_at(text);
        text = key.end;
        if (!skip(&text, "\":\""))
            return;
        struct span value = string_at(text);
        text = value.end;
        if (is_ours)
            take_variable(sighting, key, value);
        if (!skip(&text, "\"},"))
            return;
    }
}

void sighting_take_alert(struct sighting *sighting, struct alert alert)
{
    if (sighting->alert_count < MOST_ALERTS)
        sighting->alerts[sighting->alert_count++] = alert;
}

bool starts_request(const uint8_t *payload, size_t length, bool or_part)
{
    static const char version[] = " HTTP/1.";
    const uint8_t *end = payload + length;
    const uint8_t *method = payload;
    while (method < end && method < payload + 2 && (*method == '\r' || *method == '\n'))
        method++;
    const uint8_t *at = method;
    while (at < end && at < method + LONGEST_METHOD && (isalpha(*at) || *at == '-'))
        at++;
    if (at < method + SHORTEST_METHOD || end - at < 2 || *at != ' ')
        return false;
    const uint8_t *target = ++at;
    while (at < end && *at > ' ')
        at++;
    if (end - at < (ptrdiff_t)sizeof version + 1)
        return or_part && at - target >= LONG_LINE && (*target == '/' || *target == 'h');
    const uint8_t *after_version = at + sizeof version;
    return memcmp(at, version, sizeof version - 1) == 0 &&
           (*after_version == '\r' || *after_version == '\n');
}
