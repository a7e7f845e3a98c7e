/* The agent's command line, which launch.py writes. */
#ifndef FANWALL_OPTIONS_H
#define FANWALL_OPTIONS_H

#include <sys/types.h>

#include "packet.h"
#include "workers.h"

enum port { LINK, HOME_FEED, HOME_BACK, FILTER_FEED, FILTER_BACK, REJECTS, PORTS };

struct options {
    const char *interfaces[PORTS];
    const char *namespace; /* of all but the link, or NULL */
    uint32_t mtu;
    uint32_t series; /* Suricata's major version */
    struct tunnel_ports tunnels;
    struct workers workers;
    int drop_log;    /* an inherited descriptor */
    int shared_file; /* an inherited descriptor, if there are other workers */
    uid_t uid; /* 0: keep the privileges */
    gid_t gid;
};

/* Exits with a message if they are wrong. */
struct options options_parse(int argc, char **argv);

#endif
