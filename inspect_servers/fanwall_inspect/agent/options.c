#include "options.h"

#include <err.h>
#include <getopt.h>
#include <stdlib.h>

enum { MTU = PORTS, NAMESPACE, UID, GID, WORKERS, WORKER, SHARED_FILE, SERIES, DROP_LOG, CONFIG };
enum { SMALLEST_MTU = 576, LARGEST_MTU = 65000 };

static const struct option KNOWN[] = {
    {"link", required_argument, NULL, LINK},
    {"home-feed", required_argument, NULL, HOME_FEED},
    {"home-back", required_argument, NULL, HOME_BACK},
    {"rejects", required_argument, NULL, REJECTS},
    {"mtu", required_argument, NULL, MTU},
    {"namespace", required_argument, NULL, NAMESPACE},
    {"uid", required_argument, NULL, UID},
    {"gid", required_argument, NULL, GID},
    {"workers", required_argument, NULL, WORKERS},
    {"worker", required_argument, NULL, WORKER},
    {"shared-file", required_argument, NULL, SHARED_FILE},
    {"suricata", required_argument, NULL, SERIES},
    {"drop-log", required_argument, NULL, DROP_LOG},
    {"config", required_argument, NULL, CONFIG},
    {0},
};

static uint32_t number(int option, uint32_t least, uint32_t most)
{
    char *end = NULL;
    unsigned long value = strtoul(optarg, &end, 10);
    if (end == optarg || *end || value < least || value > most)
        errx(1, "--%s must be from %u to %u, not \"%s\"", KNOWN[option].name, least, most, optarg);
    return (uint32_t)value;
}

struct options options_parse(int argc, char **argv)
{
    struct options options = {.mtu = 1500, .drop_log = -1, .config = -1};
    for (int option = 0; (option = getopt_long(argc, argv, "", KNOWN, NULL)) != -1;) {
        if (option < PORTS)
            options.interfaces[option] = optarg;
        else if (option == MTU)
            options.mtu = number(MTU, SMALLEST_MTU, LARGEST_MTU);
        else if (option == NAMESPACE)
            options.namespace = optarg;
        else if (option == UID)
            options.uid = number(UID, 0, UINT32_MAX - 1);
        else if (option == GID)
            options.gid = number(GID, 0, UINT32_MAX - 1);
        else if (option == WORKERS)
            options.workers.others = number(WORKERS, 1, MAX_WORKERS) - 1;
        else if (option == WORKER)
            options.workers.index = number(WORKER, 0, options.workers.others);
        else if (option == SHARED_FILE)
            options.shared_file = (int)number(SHARED_FILE, 0, INT32_MAX);
        else if (option == SERIES)
            options.series = number(SERIES, 7, 8);
        else if (option == DROP_LOG)
            options.drop_log = (int)number(DROP_LOG, 0, INT32_MAX);
        else if (option == CONFIG)
            options.config = (int)number(CONFIG, 0, INT32_MAX);
        else
            exit(1); /* getopt has said why */
    }
    for (int port = 0; port < PORTS; port++)
        if (!options.interfaces[port])
            errx(1, "--%s is required", KNOWN[port].name);
    if (options.drop_log < 0 || options.config < 0)
        errx(1, "--drop-log and --config are required");
    return options;
}
