"""The stack's part of a controller, without a switch. It follows each policy that it reads."""

import asyncio
import json
import sys
from collections import Counter

from fanwall.paths import stack_socket
from fanwall.policy import parse_policy
from fanwall_controller.stack.stack import Stack


async def main():
    stack = Stack(stack_socket(), Counter())
    following = asyncio.create_task(stack.keep_following())
    while line := await asyncio.to_thread(sys.stdin.readline):
        match json.loads(line):
            case "follow", text:
                await stack.follow(parse_policy(text))
            case "follow_links", ports:
                stack.follow_links(ports)
            case ["stand_by"]:
                stack.stand_by()
        assert not following.done()
        added = sorted(stack.added_addresses)
        print(json.dumps({"problem": stack.problem, "added": added}), flush=True)


asyncio.run(main())
