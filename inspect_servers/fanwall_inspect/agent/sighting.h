/* What Suricata saw in one frame: the variables that the rules in sightings.py set, and alerts. */
#ifndef FANWALL_SIGHTING_H
#define FANWALL_SIGHTING_H

#include "headers.h"

enum { LONGEST_NAME = 253, NAME_ROOM = 3800, MOST_ALERTS = 32 };

struct alert {
    uint32_t signature;
    uint8_t severity;
    bool drops; /* as the rule is written */
};

/* All zeros, up to `alerts`, is a frame in which nothing was seen. */
struct sighting {
    uint32_t serial;
    bool is_filed;
    bool has_variables;
    bool overflowed; /* some names or alerts did not fit */
    uint8_t application;
    uint16_t requests; /* HTTP request lines */
    uint16_t heads;    /* whole HTTP headers, TLS hellos and DNS queries */
    uint16_t named;    /* how many of those had a name, or will have when they are whole */
    uint16_t name_bytes;
    uint8_t alert_count;
    struct alert alerts[MOST_ALERTS];
    char names[NAME_ROOM]; /* each in lower case, with no port or final dot, and ended by a NUL */
};

/* Takes an EVE record from just after its "pktvars":[. */
void sighting_take_variables(struct sighting *sighting, const char *text);

void sighting_take_alert(struct sighting *sighting, struct alert alert);

/* Whether a segment starts with an HTTP/1 request line. `or_part`: or is the start of a long one. */
bool starts_request(const uint8_t *payload, size_t length, bool or_part);

#endif
