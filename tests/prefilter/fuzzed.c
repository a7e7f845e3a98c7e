/* libFuzzer's way into the prefilter: a port, and then a payload. PREFILTER names its file. */
#include <fcntl.h>
#include <stdlib.h>

#include "prefilter.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct prefilter *prefilter;
    if (!prefilter && !(prefilter = prefilter_open(open(getenv("PREFILTER"), O_RDONLY), 1)))
        abort();
    if (size < 2)
        return 0;
    struct tuple tuple = {.version = 4, .protocol = PROTOCOL_UDP};
    tuple.port[1] = (uint16_t)(load_bytes(data, 2) % 1024);
    prefilter_clears(prefilter, &tuple, data + 2, size - 2);
    return 0;
}
