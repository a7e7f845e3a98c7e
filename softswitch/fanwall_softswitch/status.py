"""P4Runtime's failures."""

from collections.abc import Mapping

from finsy.proto import p4r, rpc_code, rpc_status

from fanwall.rpc.connection import RpcError


class Refused(RpcError):
    """A request failed, or one update of it."""


class WriteFailed(Refused):
    """Some updates of a batch failed. The others were applied."""

    def __init__(self, failures: Mapping[int, Refused], count: int) -> None:
        position, first = next(iter(failures.items()))
        message = f"{len(failures)} of {count} updates failed; at {position}: {first}"
        status = rpc_status.Status(code=rpc_code.UNKNOWN, message=message)
        for position in range(count):
            error = p4r.Error()
            if failure := failures.get(position):
                error = p4r.Error(canonical_code=failure.code, message=str(failure))
            status.details.add().Pack(error)
        super().__init__(status.code, message, status.SerializeToString())
        self.failures = failures


def invalid(message: str) -> Refused:
    return Refused(rpc_code.INVALID_ARGUMENT, message)


def unimplemented(message: str) -> Refused:
    return Refused(rpc_code.UNIMPLEMENTED, message)
