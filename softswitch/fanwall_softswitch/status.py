"""P4Runtime's failures."""

from collections.abc import Mapping

from finsy.proto import p4r, rpc_code, rpc_status

from fanwall.errors import FanwallError


class Refused(FanwallError):
    """A request, or one update of it, failed with a gRPC status code."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


class WriteFailed(Refused):
    """Some updates of a batch failed. The others were applied."""

    def __init__(self, failures: Mapping[int, Refused], count: int) -> None:
        position, first = next(iter(failures.items()))
        super().__init__(
            rpc_code.UNKNOWN, f"{len(failures)} of {count} updates failed; at {position}: {first}"
        )
        self.failures = failures
        self.count = count

    def status(self) -> rpc_status.Status:
        status = rpc_status.Status(code=self.code, message=str(self))
        for position in range(self.count):
            error = p4r.Error()
            if failure := self.failures.get(position):
                error = p4r.Error(canonical_code=failure.code, message=str(failure))
            status.details.add().Pack(error)
        return status


def invalid(message: str) -> Refused:
    return Refused(rpc_code.INVALID_ARGUMENT, message)


def unimplemented(message: str) -> Refused:
    return Refused(rpc_code.UNIMPLEMENTED, message)
