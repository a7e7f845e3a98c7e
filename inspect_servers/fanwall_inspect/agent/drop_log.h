/* Why the home Suricata dropped a frame, and what it saw in it, from EVE records on a pipe.
 *
 * Suricata writes a frame's record before it sends any later frame, so the record can be read as
 * soon as the verdict is known. All workers share the pipe, so whichever reads it stores the records
 * of all in shared memory. */
#ifndef FANWALL_DROP_LOG_H
#define FANWALL_DROP_LOG_H

#include "sighting.h"

enum { TICKETS = 4096, LONGEST_RECORD = 1 << 18 };
enum { SIGHTINGS = 512 }; /* as many as there can be answers waiting for the agent */

struct drop_record {
    uint32_t serial;
    uint32_t signature; /* the sid, or 0 */
    uint16_t ports[2];  /* of the dropped packet, if it is TCP */
    uint8_t cause;
    bool tunnelled; /* the drop was of a flow inside a tunnel */
};

/* All zeros is an empty log. */
struct drop_log {
    struct drop_record records[MAX_WORKERS][TICKETS];
    struct drop_record inner[MAX_WORKERS]; /* an inner packet's, until its outer frame's comes */
    struct sighting sightings[MAX_WORKERS][SIGHTINGS];
    struct sighting reassembled[MAX_WORKERS]; /* until the record of its last fragment comes */
    size_t pending;
    char text[LONGEST_RECORD];
};

struct drop_reader {
    struct drop_log *log;
    int pipe;
    bool shared;
    uint32_t worker;
};

/* Takes one line of EVE. */
void drop_log_take(struct drop_log *log, const char *line);

/* Empties the pipe. Call it between receiving answers and taking them. */
void drop_log_read(const struct drop_reader *reader);

/* The record of a frame that did not come back. Without one, the cause is SURICATA_LOST. */
struct drop_record drop_log_find(const struct drop_reader *reader, uint32_t serial);

const struct sighting *drop_log_sighting(const struct drop_reader *reader, uint32_t serial);

#endif
