"""A SYN flood at a published server, against nftables with SYNPROXY."""
