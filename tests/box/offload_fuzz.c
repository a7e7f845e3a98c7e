/* An input is a virtio_net_hdr and a frame. Buffers have exact sizes, for ASan to see overruns. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "offload.h"

enum { CAPACITY = 200 };

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct virtio_net_hdr undone;
    if (size <= sizeof undone)
        return 0;
    memcpy(&undone, data, sizeof undone);
    uint32_t length = (uint32_t)(size - sizeof undone);
    uint8_t *frame = memcpy(malloc(length), data + sizeof undone, length);
    uint8_t *out = malloc(CAPACITY);
    struct segmenter cut = {0};
    if (segmenter_start(&cut, frame, length, &undone, CAPACITY)) {
        uint32_t carried = 0;
        while (segmenter_has_more(&cut))
            carried += segmenter_next(&cut, out) - cut.payload;
        assert(carried == length - cut.payload);
    }
    offload_finish_checksum(frame, length, &undone);
    free(out);
    free(frame);
    return 0;
}
