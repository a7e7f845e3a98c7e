/* The Internet checksum. Sums are in memory order, so they are stored with memcpy. */
#ifndef FANWALL_CHECKSUM_H
#define FANWALL_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* The checksum of `length` bytes: 0 if they hold a right one. */
uint16_t checksum(const uint8_t *bytes, size_t length);

/* The checksum of a TCP or UDP packet, with the pseudo-header of the IP header at `ip`. */
uint16_t transport_checksum(const uint8_t *ip, uint8_t protocol, const uint8_t *bytes,
                            size_t length);

#endif
